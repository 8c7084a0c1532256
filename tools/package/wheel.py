"""`./dev wheel`: the Python package and the command, with every library that they need."""

from __future__ import annotations

import base64
import hashlib
import platform
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tools.dev import pins
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT
from tools.package import bundle, licences, project

_PROGRAMS = ("_native.abi3.so", "bin/rankwire")


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _describe(info: Path, tag: str) -> None:
    table = project.table()
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{name} = {entry}\n" for name, entry in entries.items())
        for group, entries in {"console_scripts": table["scripts"], **table["entry-points"]}.items()
    )
    for name, text in {
        "METADATA": project.metadata(_files(info / "licenses")),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: rankwire\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": entry_points,
    }.items():
        (info / name).write_text(text, encoding="utf-8")


def _pack(tree: Path, record: str, wheel: Path) -> None:
    rows = []
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in sorted(_files(tree), key=lambda name: ".dist-info/" in name):
            data = (tree / name).read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            rows.append(f"{name},sha256={digest},{len(data)}\n")
            archive.write(tree / name, name)
        archive.writestr(record, "".join([*rows, f"{record},,\n"]))


def build(bazel: Bazel, out: Path, flags: Sequence[str] = ()) -> Path:
    """Returns the path of a new wheel in the folder `out`."""
    out.mkdir(parents=True, exist_ok=True)
    built = bazel.build(["//python"], flags) / "python/rankwire"
    stem = f"rankwire-{project.version()}"
    with tempfile.TemporaryDirectory(prefix="rankwire-wheel-") as scratch:
        tree = Path(scratch, "tree")
        package, info = tree / "rankwire", tree / f"{stem}.dist-info"
        ignore = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(ROOT / "python/rankwire", package, ignore=ignore)
        shutil.copy(ROOT / "python/_rankwire_autoload.py", tree)
        programs = {built / name: package / name for name in _PROGRAMS}
        libraries = bundle.bundle(programs, tree / "rankwire.libs")
        licences.write(libraries, info / "licenses")
        major, minor = max(pins.GLIBC, bundle.oldest_glibc([*programs, *libraries]))
        tag = f"cp311-abi3-manylinux_{major}_{minor}_{platform.machine()}"
        _describe(info, tag)
        wheel = Path(scratch, f"{stem}-{tag}.whl")
        _pack(tree, f"{info.name}/RECORD", wheel)
        return Path(shutil.move(wheel, out / wheel.name))
