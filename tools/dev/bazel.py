"""Bazel, with the toolchain found."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tools.dev import pins, process, toolchain


class Bazel:
    def __init__(self, output_base: str | None = None, release: Sequence[str] = pins.BAZEL) -> None:
        prefix = toolchain.conda_prefix("bazel", release)
        self.command = [
            # The package's bin/bazel is a script that splits arguments at spaces.
            str(prefix / "bin/bazel-real"),
            # The programs that Bazel unpacks find their libraries by a path relative to this one.
            f"--output_user_root={prefix / 'share/bazel'}",
            *([f"--output_base={output_base}"] if output_base else []),
        ]
        gpu = toolchain.gpu()
        self.env = {
            **os.environ,
            "PATH": f"{os.environ['PATH']}:{prefix / 'bin'}",
            "JAVA_HOME": str(prefix / "lib/jvm"),
            "RANKWIRE_DEPS": str(toolchain.libraries()),
            "RANKWIRE_GPU_DEPS": f"{gpu}:{gpu / 'targets/x86_64-linux'}",
            "RANKWIRE_PYTHON_HEADERS": str(toolchain.python() / "include/python3.11"),
            "RANKWIRE_SYSROOT": str(toolchain.sysroot()),
        }

    def run(self, *args: str) -> int:
        return process.run([*self.command, *args], self.env)

    def output(self, *args: str) -> str:
        return process.output([*self.command, *args], self.env)

    def build(self, targets: Sequence[str], flags: Sequence[str] = ()) -> Path:
        """Builds the targets and returns the bazel-bin folder of that configuration."""
        if self.run("build", "--show_result=0", *flags, *targets) != 0:
            raise process.DevError("the build failed; see the messages above")
        return Path(self.output("info", *flags, "bazel-bin").strip())
