"""Interpreters that have Rankwire. The slow tests use the wheel, beside the real frameworks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import binary, tool

from tools.dev import process, toolchain
from tools.dev.frameworks import python as frameworks_python

_PROGRAMS = Path(__file__).parents[1] / "frameworks/programs"
_WAIT_LIMIT = 240

# With all that it needs but NumPy, which the frameworks' environment has.
_SCIKIT_LEARN = ("scikit-learn==1.7.2", "scipy==1.15.3", "joblib==1.5.2", "threadpoolctl==3.6.0")

# Other projects' servers listen on every interface, and Paddle's runs any pickle that it is sent.
# In these namespaces there is only loopback, every port is free, and no process outlives the first.
_PRIVATE = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"),
)


class Python:
    """An interpreter, and the folder from which it imports Rankwire."""

    def __init__(self, executable, package, command, scratch):
        self.executable, self.command = str(executable), str(command)
        self._package, self._scratch = package, scratch

    def run(self, *command, env=None, private=True):
        """Runs a command that must succeed. Returns what its workers reported, in rank order."""
        if private:
            probe = subprocess.run(
                ["env", *_PRIVATE, "true"], capture_output=True, text=True, check=False
            )
            if probe.returncode != 0:
                pytest.skip(f"cannot make a private network: {probe.stderr.strip()}")
        folder = self._scratch.mktemp("job")
        done = subprocess.run(
            [*(_PRIVATE if private else ()), *map(str, command)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": f"{self._package}:{_PROGRAMS}", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_WAIT_LIMIT,
            check=False,
        )
        assert done.returncode == 0, done.stdout
        return [json.loads(report.read_text()) for report in sorted(folder.glob("report-*.json"))]

    def run_job(self, workers, program, *args, env=None):
        launcher = (self.command, "run", "-n", workers, "--")
        command = (*launcher, self.executable, self.program(program), *args)
        return self.run(*command, env=env, private=False)

    def variables(self):
        """With these, `python` and `rankwire` in a shell are this one's."""
        path = [Path(self.command).parent, Path(self.executable).parent, os.environ["PATH"]]
        return {"PATH": ":".join(map(str, path)), "PYTHONPATH": str(self._package)}

    def with_folder(self, folder):
        """Returns an interpreter that also imports from `folder`."""
        return Python(self.executable, f"{self._package}:{folder}", self.command, self._scratch)

    @staticmethod
    def program(name):
        return _PROGRAMS / f"{name}.py"


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Has no framework."""
    return Python(sys.executable, binary("python"), binary("cli/rankwire"), tmp_path_factory)


@pytest.fixture(scope="session")
def cpu_pytorch(tmp_path_factory):
    """Has `pins.CPU_PYTORCH`, which is small enough to install for every run of the tests."""
    python = Path(tool("cpu_pytorch"), "bin/python")
    return Python(python, binary("python"), binary("cli/rankwire"), tmp_path_factory)


@pytest.fixture(
    scope="session", params=["cpu_pytorch", pytest.param("frameworks", marks=pytest.mark.slow)]
)
def pytorch(request):
    """Runs a test on the CPU build, and as a slow test on the wheel and PyPI's PyTorch too."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def frameworks(tmp_path_factory):
    """Has `pins.FRAMEWORKS`, and the wheel."""
    python = frameworks_python(os.environ["RANKWIRE_TEST_PYTHON"])
    site, dist = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("dist")
    dev = (os.environ["RANKWIRE_TEST_PYTHON"], process.ROOT / "dev")
    output_base = f"--output_base={os.environ['RANKWIRE_TEST_OUTPUT_BASE']}"
    wheel = process.output([*dev, "wheel", output_base, "--out", dist]).strip()
    # Beside the cached environment, which other checkouts share.
    process.output([python, "-m", "pip", "install", "--no-deps", "--target", site, wheel])
    return Python(python, site, site / "bin/rankwire", tmp_path_factory)


@pytest.fixture(scope="session")
def training(frameworks):
    """Also has scikit-learn, which ships the examples' data set."""

    def install(folder):
        pip = [frameworks.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-deps"]
        process.output([*pip, "--target", folder, *_SCIKIT_LEARN])

    key = [frameworks.executable, *_SCIKIT_LEARN]
    return frameworks.with_folder(toolchain.install_once("scikit-learn", key, install))
