"""Runs the built programs for the Python tests. Every wait is bounded."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

WAIT_LIMIT = 60


def binary(path):
    folder = os.environ.get("RANKWIRE_TEST_BIN")
    assert folder, "RANKWIRE_TEST_BIN must name Bazel's output folder, as it does under ./dev test"
    sys.audit("support.binary", str(Path(folder, path)))  # For result_cache.py.
    return str(Path(folder, path))


def tool(name):
    """The path that this function of tools/dev/toolchain.py returns, having installed the tool."""
    # Given the checkout itself, the result cache would take every file for an input.
    find = "import os, sys; sys.path.insert(0, os.path.dirname(sys.argv[1]))\n"
    find += f"from tools.dev import toolchain; print(toolchain.{name}())"
    python, tools = os.environ["RANKWIRE_TEST_PYTHON"], Path(__file__).parents[2] / "tools"
    return subprocess.check_output([python, "-c", find, tools], text=True).strip()


def worker(*commands):
    """The scripted worker of worker/worker.h, with its commands."""
    return [binary("tests/support/scripted_worker"), *commands]


def assert_no_finding(log):
    """A sanitizer's report fails even a test that expects a failure, or ignores the status."""
    assert not re.search(r"(ERROR|WARNING): \w+Sanitizer:|runtime error:", log), log


def without_wait_logs(log):
    """Drops the lines about a slow join or regroup, which a loaded machine can cause."""
    return re.sub(r"(?m)^.*waiting to (join job |regroup: ).*\n", "", log)


def rankwire(*args, env=None, **options):
    """Runs the command to its end. Its output is text unless `text=False`."""
    defaults = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    done = subprocess.run(
        [binary("cli/rankwire"), *map(str, args)],
        env={**os.environ, **(env or {})},
        timeout=WAIT_LIMIT,
        check=False,
        **{**defaults, **options},
    )
    assert_no_finding(str(done.stderr))
    return done


def succeed(*args, **options):
    """Returns the standard output of a command that must succeed."""
    done = rankwire(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + WAIT_LIMIT
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert began < deadline, "the condition never held"
        # A condition that starts a process must leave the cores to what it waits for.
        time.sleep(min(0.01 + 2 * (time.monotonic() - began), 0.25))


def free_addresses(count):
    """Ports that nobody else takes meanwhile: only this process uses their loopback address."""
    host = "127.{}.{}.{}".format(*(0x400000 + os.getpid()).to_bytes(3, "big"))
    sockets = [socket.create_server((host, 0)) for _ in range(count)]
    addresses = [f"{host}:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def process_state(pid):
    """The kernel's letter for a process, or None once it has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


class Launch:
    """A `rankwire run` in the background. Rank 0 reads our end of `process.stdin`."""

    def __init__(self, folder, args, **options):
        folder.mkdir()
        self._output, self._log = folder / "output", folder / "log"
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [binary("cli/rankwire"), "run", *map(str, args)],
                **{"stdin": subprocess.PIPE, "stdout": output, "stderr": log, **options},
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def coordinator(self):
        return wait_until(lambda: re.search(r"coordinator at (\S+)\n", self.log))[1]

    def await_output(self, pattern, count=1):
        """Returns the matches, once there are `count`."""

        def matches():
            ended = self.process.poll() is not None
            found = re.findall(pattern, self.output)
            assert len(found) >= count or not ended, self.output + self.log
            return len(found) >= count and found

        return wait_until(matches)

    def workers(self, *flags):
        status = succeed("status", "--json", "--coordinator", self.coordinator, *flags)
        return json.loads(status)["workers"]

    def wait(self):
        return self.process.wait(WAIT_LIMIT)

    def finish(self):
        self.process.stdin.close()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.finish()
        if self.process.stdout:
            self.process.stdout.close()
        assert_no_finding(self.log)


def serving(*setup):
    """A worker that joins, prints its address, and serves until the launcher's input ends."""
    return worker(*setup, "start", "address", "wait", "shutdown")


def await_addresses(job, count):
    """The addresses of a job of `serving` workers, by rank."""
    found = job.await_output(r"\[(\d+)\] OK (\S+:\d+)\n", count)
    return [address for _, address in sorted(found)]
