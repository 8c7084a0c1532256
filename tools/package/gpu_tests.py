"""`./dev test --gpu --pack`: the tests that need a GPU, for a machine that has only Python."""

from __future__ import annotations

import shutil
import tarfile
import tempfile
from pathlib import Path

from tools.dev import pins, toolchain
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, DevError
from tools.package import bundle, licences

TARGETS = ("//python", "//examples:allreduce", "//tests/gpu:device_worker")
_PROGRAMS = (
    "python/rankwire/_native.abi3.so",
    "python/rankwire/bin/rankwire",
    "examples/allreduce",
    "tests/gpu/device_worker",
)


def _assemble(built: Path, tree: Path) -> None:
    """Programs keep the paths that they have in bazel-bin."""
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    for folder in ("python/rankwire", "tests/gpu/programs"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=ignore)
    shutil.copy(ROOT / "tests/gpu/device_cases.py", tree / "tests/gpu")
    shutil.copy(ROOT / "tests/gpu/run", tree)
    test_tools = toolchain.conda_prefix("test-tools", pins.TEST_TOOLS)
    site = next(test_tools.glob("lib/python*/site-packages"))
    for package in site.glob("cloudpickle*"):
        shutil.copytree(package, tree / "python" / package.name, ignore=ignore)
    libraries = bundle.bundle({built / name: tree / name for name in _PROGRAMS}, tree / "lib")
    licences.write(libraries, tree / "licenses")


def pack(bazel: Bazel, file: Path) -> None:
    """Writes a gzipped tar archive of the folder rankwire-gpu-tests."""
    if file.is_dir() or not file.parent.is_dir():
        raise DevError(f"cannot write {file}: name a file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix="rankwire-pack-") as scratch:
        tree, packed = Path(scratch, "rankwire-gpu-tests"), Path(scratch, "archive")
        _assemble(bazel.build(TARGETS), tree)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(tree, tree.name)
        shutil.move(packed, file)
