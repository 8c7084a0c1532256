"""The wheel, installed in a new virtual environment."""

import importlib.metadata
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support.installed import (
    PYTHON_GREETINGS,
    assert_runs_the_python_example,
    assert_suits_the_oldest_glibc,
    dev,
    new_venv,
    run,
    run_as_user,
    setting,
    symbols,
)
from support.network import IP, PRIVATE, require_namespaces

from tools.dev import frameworks, pins, toolchain

# Runs a command under the root folder $1, after mounting each later pair of arguments in it.
IN_ROOT = f"""
root=$1; shift
{IP} link set lo up
while [ "$1" != -- ]; do mkdir -p "$root$2"; mount --rbind "$1" "$root$2"; shift 2; done
shift; exec unshare --root="$root" "$@"
"""

ON_OLD_GLIBC = """
import os, rankwire
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
os.environ["RANKWIRE_COORDINATOR"] = "head:" + os.environ["RANKWIRE_COORDINATOR"].split(":")[-1]
rankwire.init()
me = rankwire.me()
other = 1 - me.rank
print(me.name, "got", rankwire.rpc_sync(other, pow, args=(2, 10)))
print(me.name, "called", rankwire.rpc_sync(other, lambda: rankwire.me().name))
large = os.urandom(8 << 20)
assert rankwire.rpc_sync(other, bytes, args=(large,)) == large
rankwire.shutdown()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return Path(dev("wheel", "--out", tmp_path_factory.mktemp("wheel")).strip())


@pytest.fixture(scope="module")
def venv(wheel):
    venv = new_venv(wheel.parent / "venv")
    # The one dependency comes from our own environment, so that this needs no network.
    for file in importlib.metadata.files("cloudpickle"):
        if file.suffix != ".pyc":
            (site(venv) / file).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(file.locate(), site(venv) / file)
    run(venv / "bin/pip", "install", "--no-index", wheel)
    return venv


def site(venv):
    return next(venv.glob("lib/python*/site-packages"))


def binaries(venv):
    package = site(venv) / "rankwire"
    libraries = site(venv).glob("rankwire.libs/*")
    return [package / "_native.abi3.so", package / "bin/rankwire", *libraries]


def test_the_wheel_runs_the_example_without_the_toolchain(venv, tmp_path):
    assert_runs_the_python_example(venv, tmp_path)


def test_the_wheel_needs_no_newer_glibc_than_pytorch(wheel, venv):
    assert re.fullmatch(r"rankwire-[\d.]+-cp311-abi3-manylinux_2_28_x86_64\.whl", wheel.name)
    assert_suits_the_oldest_glibc(*binaries(venv))


def test_the_wheel_runs_a_job_where_the_only_glibc_is_the_oldest(venv, tmp_path, transport):
    """The job has TLS, as by default, and its workers look the coordinator up by name."""
    require_namespaces()
    for folder in ("etc", "tmp"):
        (tmp_path / folder).mkdir()
    (tmp_path / "etc/hosts").write_text("127.0.0.1 localhost head\n")
    (tmp_path / "etc/nsswitch.conf").write_text("hosts: files\n")
    (tmp_path / "job.py").write_text(ON_OLD_GLIBC)
    mounts = [toolchain.sysroot() / "lib64", "/lib64", toolchain.python(), "/python"]
    mounts += [site(venv), "/site", "/proc", "/proc", "/dev", "/dev"]
    python = "/python/bin/python"
    command = [python, "-m", "rankwire", "run", "-n", 2, "--", python, "/job.py"]
    env = {
        name: value for name, value in os.environ.items() if name in ("PATH", "RANKWIRE_TRANSPORT")
    }
    env |= {"HOME": "/tmp", "PYTHONPATH": "/site", "PYTHONDONTWRITEBYTECODE": "1"}
    shell = [*PRIVATE, "--mount", "sh", "-ec", IN_ROOT, "sh"]
    output = run(*shell, tmp_path, *mounts, "--", *command, env=env)
    assert sorted(output.splitlines()) == PYTHON_GREETINGS


@pytest.mark.slow
def test_auditwheel_agrees_with_the_tag(wheel):
    packages = frameworks.extra_packages(
        setting("RANKWIRE_TEST_PYTHON"), "auditwheel", pins.AUDITWHEEL
    )
    command = [setting("RANKWIRE_TEST_PYTHON"), "-m", "auditwheel", "show", wheel]
    report = " ".join(run(*command, env={**os.environ, "PYTHONPATH": str(packages)}).split())
    found = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)
    assert found and int(found[1]) <= 28, report


def test_the_wheel_shares_no_symbol_except_with_glibc_and_python(venv):
    extension, _, *libraries = binaries(venv)
    shared = {
        (name, kind)
        for name, kind in symbols(extension, *libraries)
        if kind != "A" and not re.search(r"\.rankwire(@|$)|@GLIBC_|^_?Py", name)
    }
    # Weak references to C remain: they are to hooks of the compiler, and to newer parts of glibc.
    assert [name for name, kind in shared if kind != "w" or name.startswith("_Z")] == []
    assert symbols("--defined-only", extension) == {("PyInit__native", "T")}


def test_another_grpc_or_openssl_that_is_global_is_not_called(venv, tmp_path):
    names = ("grpc_init", "gpr_malloc", "SSL_CTX_new", "CRYPTO_malloc", "_Znwm")
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in names)
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "other.so", input=source)
    program = """if True:
        import ctypes, hashlib, ssl  # Python's own OpenSSL must be bound first.
        ctypes.CDLL("./other.so", ctypes.RTLD_GLOBAL)
        import rankwire
        rankwire.init()
        print(rankwire.rpc_sync(0, pow, args=(2, 10)))
        rankwire.shutdown()
    """
    assert run_as_user(venv / "bin/python", "-c", program, cwd=tmp_path) == "1024\n"


def test_binaries_are_stripped_and_name_no_folder_of_the_toolchain(venv):
    assert not re.search(r"\.symtab|\.debug_", run("readelf", "-SW", *binaries(venv)))
    cache = setting("RANKWIRE_DEV_CACHE").encode()
    assert [file.name for file in binaries(venv) if cache in file.read_bytes()] == []


def test_the_wheel_neither_holds_nor_links_nccl_or_cuda(venv):
    assert not re.search(r"lib(nccl|cuda)", run("readelf", "--dynamic", *binaries(venv)))


def test_the_wheel_declares_its_dependency_types_and_licences(venv):
    (package,) = importlib.metadata.distributions(name="rankwire", path=[str(site(venv))])
    assert [re.match(r"\w+", line)[0] for line in package.requires] == ["cloudpickle"]
    assert (site(venv) / "rankwire/py.typed").exists()
    files = package.metadata.get_all("License-File")
    assert all(package.read_text(f"licenses/{name}") for name in files)
    owners = {name.split("/")[0] for name in files}
    assert owners >= {"LICENSE", "libgrpc", "openssl", "libabseil", "libstdcxx", "libprotobuf"}
    assert "libevent" in owners


def test_workers_do_not_inherit_the_signals_that_python_ignores(venv, tmp_path):
    command = ["run", "-n", 1, "--", "grep", "SigIgn", "/proc/self/status"]
    ignored = int(run_as_user(venv / "bin/rankwire", *command, cwd=tmp_path).split()[-1], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)
