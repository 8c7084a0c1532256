"""clang-tidy, with the flags that Bazel compiles each file with."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.dev import toolchain
from tools.dev.bazel import Bazel
from tools.dev.cache import Cache
from tools.dev.process import ROOT, say

# What Criterion's macros expand to is beyond a test's control.
_NOT_IN_TESTS = "-clang-analyzer-*,-readability-function-cognitive-complexity"

# How many steps the analyzer may take in one function. Its default, 225,000, takes three times as
# long on our code, and goes to other paths through blocks that it has already reached.
_ANALYZER_BUDGET = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=40000"]


def _package(source: str) -> str:
    for folder in Path(source).parents[:-1]:
        if (ROOT / folder / "BUILD.bazel").exists():
            return f"//{folder}:all"
    return "//:all"


def _clang_flags(arguments: list[str], output_base: Path, generated: Path) -> list[str]:
    """Keeps the flags that decide what the source means, since some others are GCC's alone."""
    flags = []
    rest = iter(arguments)
    for argument in rest:
        if argument in ("-iquote", "-isystem"):
            folder = next(rest)
            # Bazel passes our public headers as system ones, about which clang-tidy is silent.
            ours = argument == "-isystem" and "external/" not in folder
            # Not through Bazel's execution root, whose links another build may be replacing.
            homes = {"external": output_base, "bazel-out": generated.parent}
            # It skips system headers, which saves a third of its time on upb's generated ones.
            kind = "-isystem" if folder.startswith("bazel-out") else "-I" if ours else argument
            flags += [
                kind,
                str(homes.get(folder.split("/")[0], ROOT) / folder),
            ]
        elif argument.startswith(("-D", "-I", "-std=")):
            flags.append(argument)
    return [
        *flags,
        "-UNDEBUG",
        "-DRW_CHECKS=1",
        "-U_FORTIFY_SOURCE",
        "-Wno-builtin-macro-redefined",
    ]


def _compilations(bazel: Bazel, sources: list[str]) -> dict[str, list[str]]:
    """Generates the headers that the sources need, and returns each source's flags."""
    packages = sorted({_package(source) for source in sources})
    bazel.output("build", "--output_groups=compilation_prerequisites_INTERNAL_", *packages)
    query = f"mnemonic(CppCompile, {' + '.join(packages)})"
    actions = json.loads(bazel.output("aquery", "--output=jsonproto", query)).get("actions", [])
    commands = [action["arguments"] for action in actions]
    info = bazel.output("info", "output_base", "output_path").splitlines()
    folders = [Path(line.partition(": ")[2]) for line in sorted(info)]
    return {each[each.index("-c") + 1]: _clang_flags(each, *folders) for each in commands}


def _dependencies(rule: str) -> set[str]:
    """Returns the prerequisites of a Makefile rule, as the compiler's -MD writes it."""
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.partition(": ")[2])
    return {re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words}


def run(bazel: Bazel, clang_tidy: Path, sources: list[str], *, cached: bool) -> bool:
    toolchain.require_criterion()
    flags = _compilations(bazel, sources)
    config = str(ROOT / ".clang-tidy")
    cache = Cache("clang-tidy")
    unchanged = []

    def check(source: str) -> bool:
        if source not in flags:
            say(f"{source} is in no Bazel target: add it to one, or delete it")
            return False
        checks = [f"--checks={_NOT_IN_TESTS}"] if source.startswith("tests/") else []
        # The tool's path holds a digest of its version.
        command = [str(clang_tidy), "--quiet", f"--config-file={config}", *checks]
        command += [str(ROOT / source), "--", *flags[source], *_ANALYZER_BUDGET]
        if cached and cache.load(source, command)[0]:
            unchanged.append(source)
            return True
        cache.forget(source)
        with tempfile.NamedTemporaryFile("r") as rule:
            done = subprocess.run(
                [*command, f"-Wp,-MD,{rule.name}"],
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            if done.returncode == 0:
                read = _dependencies(Path(rule.name).read_text())
                cache.save(source, command, {source}, {config, *read})
            else:
                print(done.stdout or done.stderr, end="", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, sources))
    say(f"clang-tidy: {len(unchanged)} of {len(sources)} results came from the cache")
    return all(results)
