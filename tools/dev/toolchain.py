"""Installs pinned packages into a cache outside the checkout."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.dev import pins
from tools.dev.process import DevError, output, say


def cache_folder() -> Path:
    if chosen := os.environ.get("RANKWIRE_DEV_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "rankwire"


def install_once(name: str, key: Sequence[str], install: Callable[[Path], None]) -> Path:
    """Returns a folder that `install` has filled, calling it only if none has finished before.

    Packages record their own location, so the folder cannot be filled elsewhere and renamed.
    A stamp, written last, tells a whole installation from an interrupted one.
    """
    digest = hashlib.sha256("\n".join(key).encode()).hexdigest()[:12]
    folder = cache_folder() / f"{name}-{digest}"
    stamp = folder / ".complete"
    if stamp.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            say(f"installing {' '.join(key)} in {folder}")
            if folder.exists():
                shutil.rmtree(folder)
            install(folder)
            stamp.touch()
    return folder


def installer() -> Path:
    def install(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:"]
        output([*pip, "--target", folder, *pins.INSTALLER])

    return install_once("installer", pins.INSTALLER, install)


def conda_prefix(name: str, specs: Sequence[str]) -> Path:
    """Returns the root of an environment that holds these conda-forge packages."""

    def install(prefix: Path) -> None:
        env = {
            **os.environ,
            "PYTHONPATH": str(installer()),
            "RATTLER_CACHE_DIR": str(cache_folder() / "downloads"),
        }
        try:
            output([sys.executable, "-m", "tools.dev.conda_install", prefix, *specs], env)
        except DevError as error:
            raise DevError(f"{error}\nCheck that conda-forge is reachable, and retry.") from error

    return install_once(name, specs, install)


def libraries() -> Path:
    return conda_prefix("libraries", pins.LIBRARIES)


def sysroot() -> Path:
    return conda_prefix("sysroot", pins.SYSROOT) / "x86_64-conda-linux-gnu/sysroot"


def gpu() -> Path:
    return conda_prefix("gpu", pins.GPU)


def python() -> Path:
    return conda_prefix("python", pins.PYTHON)


def cpu_pytorch() -> Path:
    return conda_prefix("pytorch", pins.CPU_PYTORCH)


def etcd() -> Path:
    return conda_prefix("etcd", pins.ETCD)


def apt_get(*args: str) -> list[str]:
    """Returns a command that waits its turn, since a fresh machine is often still upgrading itself.

    apt never waits for the lock on its lists, so checkouts queue for that one with flock.
    """
    return ["flock", "/var/lib/apt/lists", "apt-get", "--option=DPkg::Lock::Timeout=600", *args]


def _unpack_from_debian(packages: Sequence[str], folder: Path) -> None:
    folder.mkdir()
    if os.geteuid() == 0:
        output(apt_get("update"))
    output(["env", "--chdir", folder, *apt_get("download", *packages)])
    for package in folder.glob("*.deb"):
        output(["dpkg-deb", "--extract", package, folder])


def iperf3() -> Path:
    """Debian's packages are only unpacked, since installing them can start a server."""
    if found := shutil.which("iperf3"):
        return Path(found)

    def install(folder: Path) -> None:
        _unpack_from_debian(pins.IPERF3, folder)
        (library,) = folder.glob("usr/lib/*/libiperf.so.0")
        path, program = (shlex.quote(str(p)) for p in (library.parent, folder / "usr/bin/iperf3"))
        (folder / "iperf3").write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={path} exec {program} "$@"\n')
        (folder / "iperf3").chmod(0o755)

    if shutil.which("apt-get") is None:
        raise DevError("it needs iperf3: put that on the PATH")
    return install_once("iperf3", pins.IPERF3, install) / "iperf3"


def promtool() -> Path:
    """Debian's package is only unpacked, since installing it would start a server."""
    if found := shutil.which("promtool"):
        return Path(found)

    def install(folder: Path) -> None:
        _unpack_from_debian([pins.PROMETHEUS], folder)
        if not (folder / "usr/bin/promtool").exists():
            raise DevError(f"{pins.PROMETHEUS} has no promtool: sudo apt-get install promtool")

    if shutil.which("apt-get") is None:
        raise DevError("the tests need Prometheus's promtool: put it on the PATH")
    return install_once("promtool", [pins.PROMETHEUS], install) / "usr/bin/promtool"


def _has_criterion() -> bool:
    probe = subprocess.run(
        [os.environ.get("CC", "cc"), "-E", "-"],
        input=b"#include <criterion/criterion.h>\n",
        capture_output=True,
        check=False,
    )
    return probe.returncode == 0


def install_from_debian(what: str, packages: Sequence[str]) -> None:
    names = " ".join(packages)
    if shutil.which("apt-get") is None or os.geteuid() != 0:
        raise DevError(f"the tests need {what}: sudo apt-get install {names}")
    say(f"installing {names}")
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    output(apt_get("update"), env)
    output(apt_get("install", "--yes", "--no-install-recommends", *packages), env)


def require_criterion() -> None:
    if not _has_criterion():
        install_from_debian("Criterion", [pins.CRITERION])


def chromedriver() -> Path:
    if shutil.which("chromedriver") is None:
        install_from_debian("Chromium", pins.CHROMIUM)
    return Path(shutil.which("chromedriver") or "chromedriver")
