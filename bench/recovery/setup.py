"""Builds and installs what suite.py needs, which has no way out of its network namespace."""

from __future__ import annotations

from bench import frameworks
from tools.dev import pins
from tools.dev.bazel import Bazel
from tools.dev.frameworks import extra_packages


def run(bazel: Bazel) -> None:
    binaries = bazel.build(["//python"])
    torchft = extra_packages(frameworks.python()[0], "torchft", pins.TORCHFT)
    python = frameworks.private_python()
    frameworks.run_module(python, binaries, "bench.recovery.suite", packages=[torchft])
