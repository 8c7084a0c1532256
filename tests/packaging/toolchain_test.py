"""How `./dev` installs what the tests need."""

import fcntl
import os
import shutil
import subprocess

import pytest

from tools.dev import toolchain


@pytest.mark.skipif(shutil.which("apt-get") is None, reason="this is not Debian or Ubuntu")
def test_an_installation_waits_while_another_holds_the_package_database(tmp_path):
    for folder in ("etc/apt", "var/lib/dpkg", "var/lib/apt/lists", "var/cache/apt/archives"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "var/lib/dpkg/status").touch()
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}";\n')
    with (tmp_path / "var/lib/dpkg/lock-frontend").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with subprocess.Popen(
            toolchain.apt_get("install", "--yes"),
            env={**os.environ, "APT_CONFIG": str(tmp_path / "apt.conf"), "LC_ALL": "C"},
            stdout=subprocess.PIPE,
            text=True,
        ) as apt:
            waited = any("Waiting for cache lock" in line for line in apt.stdout)
            fcntl.lockf(lock, fcntl.LOCK_UN)
            apt.communicate()
    assert waited
    assert apt.returncode == 0
