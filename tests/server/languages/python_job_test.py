"""Stock clients call a Python function with JSON, in a job that `rankwire run` coordinates."""

import json
import os
import sys

import pytest
from support.cluster import Cluster
from support.command import Launch, binary

from tools.dev.process import ROOT


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The coordinator's address, and a client's certificates."""
    authority = Cluster(tmp_path_factory.mktemp("python-job"))
    program = [sys.executable, ROOT / "examples/clients/serve.py"]
    job = Launch(
        authority.folder / "launch",
        ["-n", 2, *authority.flags("worker", "vision", "train"), "--", *program],
        env={**os.environ, "PYTHONPATH": binary("python")},
    )
    try:
        job.await_output("serving")
        yield job.coordinator, authority.certs("client", "vision", "train")
        assert job.finish() == 0, job.output + job.log
    finally:
        job.kill()


@pytest.fixture
def greet(client, served):
    return lambda text: client(*served, "worker1", "greet", text, name="train.vision.rankwire")


def test_json_goes_in_and_comes_out(greet):
    done = greet('{"name": "Zoë"}')
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == "worker1 greets Zoë"


def test_an_exceptions_text_arrives_unchanged(greet):
    done = greet('["100%41 世界"]')
    assert done.returncode != 0
    assert "unknown" in done.stderr.lower()
    assert "100%41 世界 is no name" in done.stderr
