"""`rankwire.paddle`, alone and against the real `paddle.distributed.rpc`."""

import os

import pytest

MODULES = ("paddle.distributed.rpc", "rankwire.paddle")

# What the caller does on Paddle, and on Rankwire. docs/paddle.md explains each that differs.
EDGES = {
    "remote exception": ("raises RuntimeError", "raises ValueError"),
    "timeout": ("dies", "raises Timeout"),
    "call to a stranger": ("raises IndexError", "raises Error"),
    "info of a stranger": ("dies", "raises Error"),
    "lambda": ("raises AttributeError", "7"),
    "tensor": ("raises TypeError", "[1]"),
    "info as a result": ("raises RuntimeError", "'b'"),
    "equal infos": ("False", "True"),
    "fractional timeout": ("raises TypeError", "0"),
    "info after shutdown": ("raises SystemError", "raises Error"),
    "init after shutdown": ("None", "None"),
}


@pytest.fixture
def host():
    """A loopback address of this run's own, so that the programs' fixed ports are free."""
    return f"127.1.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"


def check_job(reports, host):
    infos = [f"{{name: trainer{n}, rank: {n}, ip: {host}, port: {19001 + n}}}" for n in (0, 1)]
    assert len(reports) == 2
    for rank, report in enumerate(reports):
        peer = 1 - rank
        assert report["infos"]["printed"] == [infos[rank], infos[peer], f"[{', '.join(infos)}]"]
        assert report["calls"]["peer"] == f"'trainer{peer}'"
        assert report["calls"]["method"] == "Point(x=2, y=1)"
        assert "4999950000" in report["calls"]["changed after the call"]
        assert report["received"] == [f"trainer{peer}"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_children_form_a_job_without_paddle(plain, method, host):
    program = (plain.program("paddle_rpc"), "rankwire.paddle", method, host)
    check_job(plain.run(plain.executable, *program, private=False), host)


@pytest.mark.parametrize(
    ("seconds", "kind", "words"),
    [
        ("1", "Timeout", "rank 1"),
        ("soon", "ConfigError", "FLAGS_stop_check_timeout is 'soon'"),
        ("0", "ConfigError", "use a positive number of seconds"),
    ],
)
def test_paddles_variable_bounds_the_wait_for_the_others(plain, host, seconds, kind, words):
    program = f"""
import rankwire.paddle as rpc
from reporting import report
try:
    rpc.init_rpc("a", 0, 2, "{host}:19000")
except RuntimeError as error:
    report(0, [type(error).__name__, str(error)])
"""
    env = {"FLAGS_stop_check_timeout": seconds}
    ((raised, message),) = plain.run(plain.executable, "-c", program, env=env, private=False)
    assert raised == kind
    assert words in message


@pytest.mark.slow
def test_a_forked_job_gives_the_same_results_as_on_paddle(frameworks):
    program = (frameworks.executable, frameworks.program("paddle_rpc"))
    theirs, ours = (frameworks.run(*program, module, "fork", "127.0.0.1") for module in MODULES)
    assert ours == theirs
    check_job(ours, "127.0.0.1")


@pytest.mark.slow
def test_a_launched_job_gives_the_same_results_as_on_paddle(frameworks):
    command = (
        *(frameworks.executable, "-m", "paddle.distributed.launch", "--run_mode", "rpc"),
        *("--master=127.0.0.1:7000", "--host=127.0.0.1", "--nproc_per_node=2"),
        frameworks.program("paddle_rpc"),
    )
    env = {"FLAGS_FIXED_PORT": "19001", "PORT_RANGE": "10000:11000"}
    theirs, ours = (frameworks.run(*command, module, "launched", env=env) for module in MODULES)
    assert ours == theirs
    check_job(ours, "127.0.0.1")


@pytest.mark.slow
def test_the_differences_from_paddle_are_the_documented_ones(frameworks):
    program = (frameworks.executable, frameworks.program("paddle_edges"))
    (theirs,), (ours,) = (frameworks.run(*program, module) for module in MODULES)
    assert {case: (theirs[case], ours[case]) for case in theirs} == EDGES
