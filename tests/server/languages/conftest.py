"""The programs of examples/clients, installed and built on first use."""

import os
import subprocess
import sys

import pytest
from support.command import WAIT_LIMIT

from tools.dev import pins, process, toolchain

EXAMPLES = process.ROOT / "examples/clients"
FROM_DEBIAN = {"go": pins.GO_CLIENT, "java": pins.JAVA_CLIENT}


def require_packages(language):
    packages = FROM_DEBIAN[language]
    try:
        states = process.output(["dpkg-query", "-Wf", "${db:Status-Status} ", *packages]).split()
    except (process.DevError, FileNotFoundError):
        states = []
    if set(states) != {"installed"}:
        toolchain.install_from_debian(f"gRPC for {language}", packages)


@pytest.fixture(scope="session")
def grpcurl_folder():
    return toolchain.conda_prefix("grpcurl", pins.GRPCURL) / "bin"


@pytest.fixture(
    scope="session",
    params=["grpcurl", "python", *(pytest.param(x, marks=pytest.mark.slow) for x in FROM_DEBIAN)],
)
def client(request, tmp_path_factory):
    """Runs an example to its end. `name` is the one that the coordinator must have."""
    language = request.param
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"LC_ALL": "C.UTF-8", "PYTHON": sys.executable}
    if language in FROM_DEBIAN:
        require_packages(language)
    if language == "grpcurl":
        env["PATH"] = f"{request.getfixturevalue('grpcurl_folder')}:{env['PATH']}"
        program = EXAMPLES / "call.sh"
    else:
        program = tmp_path_factory.mktemp(language) / "call"
        env["GOCACHE"] = str(toolchain.cache_folder() / "go-build")
        process.output([EXAMPLES / "build.sh", language, program.parent], env)

    def run(*args, name=None):
        return subprocess.run(
            [program, *args],
            env=env | ({"COORDINATOR_NAME": name} if name else {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=WAIT_LIMIT,
            check=False,
        )

    return run
