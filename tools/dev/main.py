"""The command line of `./dev`."""

from __future__ import annotations

import os

from tools.dev.bazel import Bazel


def main(argv: list[str]) -> int:
    bazel = Bazel()
    os.execve(bazel.command[0], [*bazel.command, *argv[1:]], bazel.env)
