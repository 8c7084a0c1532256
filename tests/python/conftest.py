"""Starts the programs in programs/. Only they import rankwire."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import WAIT_LIMIT, assert_no_finding, binary, wait_until

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(autouse=True)
def package_on_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", binary("python"))
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    if runtimes := os.environ.get("RANKWIRE_TEST_PRELOAD"):
        # Python itself is not built with the sanitizers, and does not free everything at exit.
        monkeypatch.setenv("LD_PRELOAD", runtimes)
        monkeypatch.setenv("PYTHONMALLOC", "malloc")
        monkeypatch.setenv(
            "ASAN_OPTIONS",
            "abort_on_error=1:detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16",
        )
        monkeypatch.setenv("UBSAN_OPTIONS", "abort_on_error=1:print_stacktrace=1")


@pytest.fixture
def ordinary_allocator():
    if "RANKWIRE_TEST_PRELOAD" in os.environ:
        pytest.skip("it measures memory, which ASan's allocator holds back")


@pytest.fixture
def reserve_address():
    """Gives loopback addresses that a server can bind, and that no other socket is given."""
    with contextlib.ExitStack() as sockets:

        def reserve():
            holder = sockets.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{holder.getsockname()[1]}"

        yield reserve


class Worker:
    """A process that runs one function of a program. It leads a process group of its own."""

    def __init__(self, python, scenario, args, env, log):
        program, function = scenario.split(".")
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [python, PROGRAMS / f"{program}.py", function, *map(str, args)],
                env={**os.environ, **env},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def await_line(self, start):
        """Returns the rest of the first line with this start."""

        def found():
            ended = self.process.poll() is not None
            lines = [line for line in self.output.split("\n")[:-1] if line.startswith(start)]
            assert lines or not ended, self.output
            return lines

        return wait_until(found)[0].removeprefix(start).strip()

    def finish(self, status=0):
        """Ends its input, and returns its output once it has exited."""
        self.process.stdin.close()
        assert self.process.wait(WAIT_LIMIT) == status, self.output
        assert_no_finding(self.output)
        for trouble in ["Exception ignored", "Fatal Python error", "never awaited"]:
            assert trouble not in self.output
        return self.output

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait(WAIT_LIMIT)


@pytest.fixture
def start(tmp_path, reserve_address):
    """Starts `count` workers of a job, with no launcher. Each runs "program.function"."""
    started = []

    def start_workers(scenario, count, *args, pythons=None, **env):
        job = {"RANKWIRE_MASTER": reserve_address(), "RANKWIRE_WORLD_SIZE": str(count)}
        for rank in range(count):
            place = {**job, "RANKWIRE_RANK": str(rank), **env}
            python = sys.executable if pythons is None else pythons[rank]
            started.append(Worker(python, scenario, args, place, tmp_path / f"{len(started)}.log"))
        return started[-count:]

    yield start_workers
    for each in started:
        each.kill()
        print(each.output)


@pytest.fixture
def run(start):
    """Runs a job to its end. The workers make the assertions, and each must get to the last."""

    def run_job(scenario, count, *args, killed=(), **env):
        for rank, each in enumerate(start(scenario, count, *args, **env)):
            if rank in killed:
                each.finish(-signal.SIGKILL)
            else:
                assert "scenario complete" in each.finish()

    return run_job
