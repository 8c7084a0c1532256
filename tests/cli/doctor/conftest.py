"""Runs `rankwire doctor`, with a double of the driver."""

import os
import socket
import subprocess

import pytest
from support.command import (
    WAIT_LIMIT,
    binary,
    succeed,
)
from support.doctor import Report, address_of, issue


@pytest.fixture
def port():
    """A port that is ours, and refuses connections until the test listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        bound.settimeout(WAIT_LIMIT)
        yield bound


@pytest.fixture
def doctor(port):
    """By default, as the rank 0 that would host the coordinator at `port`, with two GPUs."""

    def run(*flags, command=None, **variables):
        defaults = {"RANKWIRE_MASTER": address_of(port), "LD_LIBRARY_PATH": binary("tests/doubles")}
        done = subprocess.run(
            [*(command or [binary("cli/rankwire")]), "doctor", *map(str, flags)],
            env={**os.environ, **defaults, **{key: str(text) for key, text in variables.items()}},
            capture_output=True,
            text=True,
            timeout=WAIT_LIMIT,
            check=False,
        )
        return Report(done)

    return run


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authorities")
    for name in ("ours", "theirs"):
        succeed("certs", "init", folder / name)
    return folder / "ours", folder / "theirs"


@pytest.fixture
def certs(authorities, tmp_path):
    return issue(authorities[0], tmp_path / "certs")
