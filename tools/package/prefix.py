"""`./dev install`: the command and the C library, in a folder that can be moved as a whole."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, DevError
from tools.package import bundle, licences, project

# Files of this folder, and where each goes.
_TEMPLATES = {
    "rankwire.pc": "lib/pkgconfig",
    "rankwire-config.cmake": "lib/cmake/rankwire",
    "rankwire-config-version.cmake": "lib/cmake/rankwire",
}


def _assemble(built: Path, tree: Path) -> None:
    version = project.version()
    major = version.split(".")[0]
    soname = f"librankwire.so.{major}"
    programs = {
        built / "cli/rankwire": tree / "bin/rankwire",
        built / "tools/librankwire.so": tree / "lib" / soname,
    }
    licences.write(bundle.bundle(programs, tree / "lib/rankwire"), tree / "share/licenses/rankwire")
    (tree / "lib/librankwire.so").symlink_to(soname)
    for part in (".", "agent", "client", "common", "gpu", "server"):
        shutil.copytree(ROOT / part / "include", tree / "include", dirs_exist_ok=True)
    for name, folder in _TEMPLATES.items():
        text = Path(__file__).with_name(name).read_text(encoding="utf-8")
        for key, value in (("@VERSION@", version), ("@MAJOR@", major), ("@SONAME@", soname)):
            text = text.replace(key, value)
        (tree / folder).mkdir(parents=True, exist_ok=True)
        (tree / folder / name).write_text(text, encoding="utf-8")


def install(bazel: Bazel, prefix: Path) -> None:
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".rankwire-", dir=prefix)
    except OSError as error:
        raise DevError(
            f"cannot install in {prefix}: {error.strerror}; choose a folder that you can write to"
        ) from error
    with scratch as folder:
        tree = Path(folder)
        _assemble(bazel.build(["//cli:rankwire", "//tools:librankwire.so"]), tree)
        for file in sorted(path for path in tree.rglob("*") if not path.is_dir()):
            target = prefix / file.relative_to(tree)
            target.parent.mkdir(parents=True, exist_ok=True)
            # A job that is running from an earlier installation keeps the files that it has mapped.
            if os.path.lexists(target):
                target.unlink()
            shutil.move(file, target)
