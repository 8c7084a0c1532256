"""clang-tidy, with the flags that Bazel compiles each file with."""

from __future__ import annotations

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.dev import toolchain
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, say

# What Criterion's macros expand to is beyond a test's control.
_NOT_IN_TESTS = "-clang-analyzer-*,-readability-function-cognitive-complexity"


def _package(source: str) -> str:
    for folder in Path(source).parents[:-1]:
        if (ROOT / folder / "BUILD.bazel").exists():
            return f"//{folder}:all"
    return "//:all"


def _clang_flags(arguments: list[str]) -> list[str]:
    """Keeps the flags that decide what the source means, since some others are GCC's alone."""
    flags = []
    rest = iter(arguments)
    for argument in rest:
        if argument in ("-iquote", "-isystem"):
            folder = next(rest)
            # Bazel passes our public headers as system ones, about which clang-tidy is silent.
            ours = argument == "-isystem" and "external/" not in folder
            flags += ["-I" if ours else argument, folder]
        elif argument.startswith(("-D", "-I", "-std=")):
            flags.append(argument)
    return [*flags, "-UNDEBUG", "-U_FORTIFY_SOURCE", "-Wno-builtin-macro-redefined"]


def _compilations(bazel: Bazel, sources: list[str]) -> dict[str, list[str]]:
    """Generates the headers that the sources need, and returns each source's flags."""
    packages = sorted({_package(source) for source in sources})
    bazel.output("build", "--output_groups=compilation_prerequisites_INTERNAL_", *packages)
    query = f"mnemonic(CppCompile, {' + '.join(packages)})"
    actions = json.loads(bazel.output("aquery", "--output=jsonproto", query)).get("actions", [])
    commands = [action["arguments"] for action in actions]
    return {command[command.index("-c") + 1]: _clang_flags(command) for command in commands}


def run(bazel: Bazel, clang_tidy: Path, sources: list[str]) -> bool:
    toolchain.require_criterion()
    flags = _compilations(bazel, sources)
    folder = bazel.output("info", "execution_root").strip()

    def check(source: str) -> bool:
        if source not in flags:
            say(f"{source} is in no Bazel target: add it to one, or delete it")
            return False
        checks = [f"--checks={_NOT_IN_TESTS}"] if source.startswith("tests/") else []
        options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}", *checks]
        done = subprocess.run(
            [clang_tidy, *options, ROOT / source, "--", *flags[source]],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            print(done.stdout or done.stderr, end="", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, sources))
    return all(results)
