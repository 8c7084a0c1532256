"""Builds and installs what suite.py needs, which has no way out of its network namespace."""

from __future__ import annotations

from bench import frameworks
from tools.dev import toolchain
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, output


def run(bazel: Bazel) -> None:
    binaries = bazel.build(["//python", "//bench/calls:floor", "//bench/network:delay_line"])
    args = [f"--binaries={binaries}"]
    try:
        args.append(f"--iperf3={toolchain.iperf3()}")
    except DevError as error:
        args.append(f"--no-iperf3={error}")
    python = frameworks.python()
    try:
        output([*frameworks.private(), "true"])
        python = frameworks.private_python()
    except DevError as error:
        args.append(f"--no-namespace={str(error).splitlines()[-1]}")
    frameworks.run_module(python, binaries, "bench.network.suite", *args)
