"""`./dev fuzz`: libFuzzer on each target of tests/fuzz."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from tools.dev import pins, process, toolchain
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, DevError, say

_SEEDS = ROOT / "tests/fuzz/seeds"


def names() -> list[str]:
    return sorted(folder.name for folder in _SEEDS.glob("*"))


def _fuzz(program: Path, name: str, seconds: int) -> bool:
    folder = toolchain.cache_folder() / "fuzz" / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    log = folder / "log"
    say(f"fuzzing {name} for {seconds} s; its log is {log}")
    flags = [f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={folder}/"]
    with log.open("w") as file:
        status = subprocess.run(
            # libFuzzer adds what it finds to the first folder only.
            [str(program), *flags, str(folder / "corpus"), str(_SEEDS / name)],
            env=process.isolated_environment(folder),
            stderr=file,
            check=False,
        ).returncode
    lines = log.read_text(errors="replace").splitlines()
    progress = [number for number, line in enumerate(lines) if re.match(r"#\d", line)]
    if status == 0:
        print(f"{name}: {lines[progress[-1]]}", flush=True)
        return True
    print("\n".join(lines[progress[-1] if progress else 0 :]), flush=True)
    say(f"{name} failed. To repeat that: {program} FILE. Keep the file in {_SEEDS / name}")
    return False


def run(bazel: Bazel, chosen: list[str], seconds: int) -> bool:
    for name in chosen:
        if name not in names():
            raise DevError(f"there is no fuzz target {name!r}: use {', '.join(names())}")
    if seconds < 1:
        raise DevError("--seconds must be at least 1")
    chosen = chosen or names()
    clang = toolchain.conda_prefix("fuzzer", pins.FUZZER) / "bin/clang-22"
    binaries = bazel.build(
        [f"//tests/fuzz:{name}_fuzzer" for name in chosen],
        ["--config=fuzz", "--platform_suffix=fuzz", f"--repo_env=CC={clang}"],
    )
    passed = [_fuzz(binaries / f"tests/fuzz/{name}_fuzzer", name, seconds) for name in chosen]
    return all(passed)
