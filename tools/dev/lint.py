"""`./dev lint`: the formatters, the linters and the type checker."""

from __future__ import annotations

import os
from pathlib import Path

from tools.dev import pins, process, tidy, toolchain
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, say


def run(bazel: Bazel, paths: list[str], *, fix: bool, cached: bool) -> bool:
    for path in paths:
        if not Path(path).exists():
            raise DevError(f"cannot lint {path}: no such file or folder")
    files = process.checkout_files([Path(path).resolve() for path in paths])
    c = [name for name in files if name.endswith((".c", ".h"))]
    scripts = [name for name in files if name.endswith(".js")]
    starlark = [name for name in files if name.endswith((".bazel", ".bzl", ".BUILD", "WORKSPACE"))]
    python = [name for name in files if name.endswith((".py", ".pyi")) or name == "dev"]
    # ./dev runs on an older Python than the package needs.
    dev = [name for name in python if name.startswith("tools/") or name == "dev"]
    typed = [name for name in python if name not in dev and not name.startswith("tests/")]

    tools = toolchain.conda_prefix("linters", pins.LINTERS) / "bin"
    # mypy reads py-rattler's types from there.
    env = {**os.environ, "PYTHONPATH": str(toolchain.installer())}
    # Each tool, its files, its arguments to fix, and its arguments to check.
    steps: list[tuple[str, list[str], list[str] | None, list[str]]] = [
        ("clang-format", c + scripts, ["-i"], ["--dry-run", "--Werror"]),
        ("buildifier", starlark, ["--lint=fix"], ["--mode=check", "--lint=warn"]),
        ("ruff", python, ["check", "--silent", "--fix"], ["check", "--quiet"]),
        ("ruff", python, ["format", "--quiet"], ["format", "--quiet", "--diff"]),
        ("mypy", dev, None, ["--no-error-summary", "--python-version=3.10"]),
        ("mypy", typed, None, ["--no-error-summary"]),
    ]
    if fix:
        for tool, names, fixing, _ in steps:
            if names and fixing:
                process.run([tools / tool, *fixing, *names], env)
    failed = {
        tool
        for tool, names, _, checking in steps
        if names and process.run([tools / tool, *checking, *names], env) != 0
    }
    sources = [name for name in c if name.endswith(".c")]
    if sources and not tidy.run(bazel, tools / "clang-tidy", sources, cached=cached):
        failed.add("clang-tidy")

    say(f"lint failed: {', '.join(sorted(failed))}" if failed else "lint passed")
    return not failed
