"""The build backend (PEP 517) by which pip installs from a checkout or a Git URL."""

from __future__ import annotations

import io
import tarfile
import tempfile
from pathlib import Path

from tools.dev import process
from tools.dev.bazel import Bazel
from tools.package import project, wheel

_FLAGS = (
    "--experimental_convenience_symlinks=ignore",
    # A new warning in the user's compiler is no reason to refuse an installation.
    "--per_file_copt=.*@-Wno-error",
)


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    # pip deletes its clone, so neither Bazel's server nor its outputs are of use afterwards.
    with tempfile.TemporaryDirectory(prefix="rankwire-build-") as output_base:
        try:
            bazel = Bazel(output_base)
            try:
                return wheel.build(bazel, Path(wheel_directory).resolve(), _FLAGS).name
            finally:
                bazel.run("shutdown")
        except process.DevError as error:
            raise SystemExit(f"cannot build rankwire: {error}") from None


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    stem = f"rankwire-{project.version()}"
    metadata = project.metadata(["LICENSE"]).encode()
    entry = tarfile.TarInfo(f"{stem}/PKG-INFO")
    entry.size = len(metadata)
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as archive:
        for name in filter(None, process.output(["git", "ls-files", "-z"]).split("\0")):
            archive.add(process.ROOT / name, f"{stem}/{name}")
        archive.addfile(entry, io.BytesIO(metadata))
    return f"{stem}.tar.gz"
