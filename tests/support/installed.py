"""Runs what was installed as its user would: away from the checkout and the toolchain."""

import functools
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

C_GREETINGS = ["[0] hello, worker0", "[1] hello, worker1"]
PYTHON_GREETINGS = [
    "[0] worker0 called worker1",
    "[0] worker0 got 1024",
    "[1] worker1 called worker0",
    "[1] worker1 got 1024",
]

_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_HIDE_THEN_RUN = """
while [ "$1" != -- ]; do [ ! -d "$1" ] || mount -t tmpfs none "$1" || exit; shift; done
shift; exec "$@"
"""


def setting(name):
    assert name in os.environ, f"{name} must be set, as it is under ./dev test"
    return os.environ[name]


def run(*command, **options):
    """Returns the standard output of a command that must succeed."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dev(command, *args):
    base = setting("RANKWIRE_TEST_OUTPUT_BASE")
    return run(
        setting("RANKWIRE_TEST_PYTHON"), ROOT / "dev", command, f"--output_base={base}", *args
    )


def build_folders():
    return [str(ROOT), setting("RANKWIRE_DEV_CACHE"), setting("RANKWIRE_TEST_OUTPUT_BASE")]


@functools.cache
def _can_hide():
    probe = [*_UNSHARE, "mount", "-t", "tmpfs", "none", ROOT]
    if shutil.which("unshare") and subprocess.run(probe, check=False).returncode == 0:
        return True
    warnings.warn("no mount namespace is permitted, so the toolchain stays visible", stacklevel=1)
    return False


def run_as_user(*command, cwd, env=None):
    """Like `run`, with a bare environment and the build's folders hidden."""
    hide = [*_UNSHARE, "sh", "-c", _HIDE_THEN_RUN, "sh", *build_folders(), "--"]
    bare = {name: os.environ[name] for name in ("PATH", "HOME")}
    return run(*(hide if _can_hide() else []), *command, cwd=cwd, env={**bare, **(env or {})})


def assert_loads_only_its_own(maps, home):
    """`maps` is /proc/PID/maps of a process that uses the installation at `home`."""
    files = {line.split(maxsplit=5)[5] for line in maps.splitlines() if " /" in line}
    assert not [file for file in files for folder in build_folders() if file.startswith(folder)]
    assert not [file for file in files if Path(file).name.startswith(("libnccl", "libcuda"))]
    for library in ("libgrpc", "libssl", "libcrypto", "libstdc++", "libgcc_s"):
        copies = [file for file in files if Path(file).name.startswith(f"{library}-rankwire-")]
        assert [Path(file).is_relative_to(home) for file in copies] == [True], library


def symbols(*arguments):
    """Returns the name and the kind of each dynamic symbol that nm lists."""
    lines = run("nm", "--dynamic", "--portability", *arguments).splitlines()
    return {tuple(line.split()[:2]) for line in lines if not line.endswith(":")}


def assert_suits_the_oldest_glibc(*files):
    versions = re.findall(r"Name: GLIBC_(\S+)", run("readelf", "--version-info", *files))
    assert versions
    assert {
        each for each in versions if not re.fullmatch(r"2\.(1?\d|2[0-8])(\.\d)?", each)
    } == set()


def new_venv(folder):
    python = setting("RANKWIRE_TEST_PYTHON")
    if run(python, "-c", "import sys; print(sys.version_info >= (3, 11))").strip() != "True":
        pytest.skip(f"the package needs Python 3.11, and {python} is older")
    run(python, "-m", "venv", folder)
    return folder


def assert_runs_the_python_example(venv, folder):
    shutil.copy(ROOT / "examples/hello.py", folder)
    env = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
    command = ["rankwire", "run", "-n", 2, "--", "python", "hello.py"]
    assert sorted(run_as_user(*command, cwd=folder, env=env).splitlines()) == PYTHON_GREETINGS
    program = "import rankwire; rankwire.init(); print(open('/proc/self/maps').read())"
    assert_loads_only_its_own(run_as_user("python", "-c", program, cwd=folder, env=env), venv)
