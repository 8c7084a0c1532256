"""An environment with the real PyTorch and Paddle, for tests and benchmarks. It takes 6 GB."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tools.dev import pins, process, toolchain


def _base_python(host: str) -> str:
    """Prefers the host's Python: conda's brings a new libstdc++, which would hide a clash."""
    minor = int(process.output([host, "-c", "import sys; print(sys.version_info.minor)"]))
    if 11 <= minor <= 13:  # Those that Paddle's wheels support.
        return host
    return str(toolchain.conda_prefix("test-tools", pins.TEST_TOOLS) / "bin/python")


def python(host: str) -> Path:
    """Returns the environment's interpreter. `host` is the Python that runs ./dev."""
    base = _base_python(host)

    def install(folder: Path) -> None:
        process.output([base, "-m", "venv", folder])
        pip: process.Command = [folder / "bin/python", "-m", "pip", "install"]
        process.output([*pip, "--only-binary=:all:", "--no-cache-dir", *pins.FRAMEWORKS])

    return toolchain.install_once("frameworks", [base, *pins.FRAMEWORKS], install) / "bin/python"


def extra_packages(interpreter: str | Path, name: str, specs: Sequence[str]) -> Path:
    """Returns a folder for that interpreter's PYTHONPATH, with exactly these packages of PyPI."""

    def install(folder: Path) -> None:
        pip: process.Command = [interpreter, "-m", "pip", "install", "--only-binary=:all:"]
        process.output([*pip, "--no-deps", "--target", folder, *specs])

    return toolchain.install_once(name, [str(interpreter), *specs], install)
