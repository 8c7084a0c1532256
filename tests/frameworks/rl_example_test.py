"""examples/rl.py, while one rollout worker is killed and another is added."""

import os
import re
import signal
import statistics
from pathlib import Path

import pytest
from support.command import wait_until
from support.network import Network, require_namespaces

from tools.dev import pins, process, toolchain

EXAMPLE = process.ROOT / "examples/rl.py"

# What transformers needs, and `pins.FRAMEWORKS` brings but `pins.CPU_PYTORCH` does not.
_BESIDE = ("anyio==4.17.0", "h11==0.16.0", "idna==3.22")

# The newcomer loads its model with the others, and joins when it is given a line.
_ON_A_LINE = """
import runpy, sys, rankwire
rankwire.init = lambda init=rankwire.init: (input(), init())
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def assert_learned_from_the_newcomer_too(outputs, steps, gain):
    """`outputs` are the trainers'."""
    found = [re.findall(r"step (\d+): reward ([\d.]+) from (\w+)", each) for each in outputs]
    for output, rows in zip(outputs, found, strict=True):
        assert [int(step) for step, _, _ in rows] == list(range(1, steps + 1)), output
        assert "trained in generation 1" in output
    first, last = (
        statistics.mean(float(reward) for rows in found for _, reward, _ in rows[part])
        for part in (slice(3), slice(-3, None))
    )
    assert last > first + gain, outputs
    # The lost worker's batches are too old by then. The newcomer has its name, or else rollout3 if
    # the launcher had yet to say that it would start no replacement.
    late = {worker for rows in found for _, _, worker in rows[steps // 2 :]}
    assert late in [{"rollout0", "rollout2", each} for each in ("rollout1", "rollout3")], outputs


@pytest.fixture
def small_transformers(cpu_pytorch):
    specs = [*pins.TRANSFORMERS, *_BESIDE]

    def install(folder):
        """That interpreter has no pip. Bytecode is written by the first import."""
        pip = [os.environ["RANKWIRE_TEST_PYTHON"], "-m", "pip", "install", "--only-binary=:all:"]
        version = pins.CPU_PYTORCH[0].removeprefix("python=")
        flags = ["--no-deps", "--no-compile", "--python-version", version, "--target", folder]
        process.output([*pip, *flags, *specs])

    key = [cpu_pytorch.executable, *specs]
    return cpu_pytorch.with_folder(toolchain.install_once("cpu-transformers", key, install))


def test_a_tiny_model_learns(small_transformers):
    python, steps = small_transformers, 60
    command = python.executable, python.program("rl_tiny"), EXAMPLE, steps, 5, 10
    reports = python.run(*command, env={"HF_HUB_OFFLINE": "1"})
    assert_learned_from_the_newcomer_too(["\n".join(lines) for lines in reports], steps, gain=0.5)


@pytest.fixture
def hosts(tmp_path):
    require_namespaces()
    network = Network(tmp_path)
    try:
        yield network.hosts(6)
    finally:
        network.close()


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in tasks for child in each.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


@pytest.mark.slow
def test_distilgpt2_learns_on_six_hosts(transformers, hosts, monkeypatch):
    steps, master = 20, f"{hosts[0].address}:29500"
    for name, value in transformers.variables().items():
        monkeypatch.setenv(name, value)
    run = ["rankwire", "run", "--elastic", "--max-restarts", 0, "--nnodes", 5, "--master", master]
    launchers = [
        hosts[node].start(*run, "--node-rank", node, f"--group={group}=1", "--", "python", EXAMPLE)
        for node, group in enumerate(["trainer"] * 2 + ["rollout"] * 3)
    ]
    place = "RANKWIRE_GROUP=rollout", f"RANKWIRE_COORDINATOR={master}"
    newcomer = hosts[5].start("env", *place, "python", "-c", _ON_A_LINE, EXAMPLE)

    def await_step(step):
        first = launchers[0]
        wait_until(lambda: f"step {step}:" in first.output or first.popen.poll() is not None)

    wait_until(lambda: "Loading weights" in launchers[0].log + launchers[0].output)
    for step in range(1, steps + 1):
        await_step(step)
        if step == 3:
            os.kill(descendants(launchers[3].popen.pid)[-1], signal.SIGKILL)
            wait_until(lambda: '"rollout1" (rank 3) is lost' in launchers[0].log)
            newcomer.tell("start")

    assert [each.finish() for each in (*launchers, newcomer)] == [0] * 6
    print(launchers[0].output)
    assert_learned_from_the_newcomer_too([each.output for each in launchers[:2]], steps, gain=0.5)
