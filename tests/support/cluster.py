"""An authority, a standalone coordinator, and jobs of scripted workers on it.

Use the fixture `cluster`, or `with Cluster(folder) as cluster`. Every wait is bounded.
"""

import itertools
import json
import os
import re
import select
import signal
import subprocess

from support.command import (
    WAIT_LIMIT,
    assert_no_finding,
    binary,
    rankwire,
    succeed,
    wait_until,
    worker,
)


class Process:
    """A program in the background, whose standard error is kept in `log`."""

    def __init__(self, log, command, env=None, **options):
        self._log = log
        with log.open("wb") as errors:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                env={**os.environ, **(env or {})},
                **options,
            )

    @property
    def log(self):
        return self._log.read_text()

    def read_line(self, timeout=WAIT_LIMIT):
        assert select.select([self.process.stdout], [], [], timeout)[0], "no answer\n" + self.log
        line = self.process.stdout.readline().decode()
        assert line, "it has ended\n" + self.log
        return line.removesuffix("\n")

    def signal(self, number):
        self.process.send_signal(number)
        if number == signal.SIGSTOP:
            # Its threads run on until each has taken the signal.
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def wait(self):
        return self.process.wait(WAIT_LIMIT)

    def kill(self):
        self.process.kill()
        self.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Worker(Process):
    """A scripted worker, which takes the commands of worker/main.c."""

    def tell(self, command):
        self.process.stdin.write(f"{command}\n".encode())

    def ask(self, command):
        """The answer: `OK [TEXT]`, or `STATUS [RANKS] MESSAGE`."""
        self.tell(command)
        return self.read_line()

    def result(self):
        """The text of the next answer, which must be a success."""
        status, _, text = self.read_line().partition(" ")
        assert status == "OK", f"{status} {text}\n{self.log}"
        return text

    def do(self, command):
        self.tell(command)
        return self.result()


def together(workers, command):
    """Has all of them run a command that waits for the others, and returns their results."""
    for each in workers:
        each.tell(command)
    return [each.result() for each in workers]


# Folders that `rankwire certs` has made for earlier tests: each file's name, bytes and mode.
_made = {}


def _make_once(out, key, *args):
    """Runs `rankwire certs ARGS`, which fills `out`, or copies what it made for the same key."""
    key = (binary("cli/rankwire"), *key)
    if key not in _made:
        succeed("certs", *args)
        _made[key] = [(each.name, each.read_bytes(), each.stat().st_mode) for each in out.iterdir()]
        return
    out.mkdir(parents=True)
    for name, content, mode in _made[key]:
        (out / name).write_bytes(content)
        (out / name).chmod(mode)


class Cluster:
    """Call `start`, then `job`. With `secret=True` nobody has a certificate folder.

    Clusters with the same `authority` name have the same authority. By default each has its own.
    """

    def __init__(self, folder, secret=False, authority=None):
        self.folder = folder
        self.ca = None if secret else folder / "ca"
        self.coordinator = None
        self.address = None
        self._processes = []
        self._numbers = itertools.count()
        if self.ca:
            _make_once(self.ca, [authority or folder], "init", self.ca)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The coordinator must stop cleanly, whatever the test has left in it."""
        running = self.coordinator and self.coordinator.process.poll() is None
        try:
            if running:
                self.coordinator.process.terminate()
                assert self.coordinator.wait() == 0, self.coordinator.log
        finally:
            for each in self._processes:
                each.kill()
        for each in self._processes:
            assert_no_finding(each.log)
            assert -each.process.returncode not in (signal.SIGSEGV, signal.SIGABRT), each.log

    def certs(self, role, tenant=None, job=None):
        """The folder of a certificate, which is issued on first use."""
        out = self.folder / f"certs-{role}-{tenant}-{job}"
        if not out.exists():
            given = {"--ca": self.ca, "--role": role, "--tenant": tenant, "--job": job}
            flags = [word for pair in given.items() if pair[1] for word in pair]
            signer = (
                [each.read_bytes() for each in sorted(self.ca.glob("ca.*"))] if self.ca else [out]
            )
            _make_once(out, [*signer, role, tenant, job], "issue", *flags, "--out", out)
        return out

    def flags(self, role, tenant=None, job=None):
        return ["--certs", self.certs(role, tenant, job)] if self.ca else []

    def spawn(self, command, kind=Process, **options):
        """Starts a process that is killed at the end."""
        self._processes.append(kind(self.folder / f"log-{next(self._numbers)}", command, **options))
        return self._processes[-1]

    def start(self, *flags, config=None, listen="127.0.0.1:0", **options):
        """Starts the coordinator, and returns the cluster. `config` is the file's text."""
        if config is not None:
            (self.folder / "coordinator.ini").write_text(config)
            flags = (*flags, "--config", self.folder / "coordinator.ini")
        command = [binary("cli/rankwire"), "coordinator", "--listen", listen]
        started = self.spawn([*command, *self.flags("coordinator"), *flags], **options)
        self.coordinator = started

        def ready():
            assert started.process.poll() is None, started.log
            return re.search(r"coordinator at (\S+)\n", started.log)

        self.address = wait_until(ready)[1]
        return self

    def worker(self, tenant, job, rank=0, size=1, *, certs=None, env=None, program=None):
        """A worker that has yet to be told to `start`. Its certificate is for that job alone."""
        place = {
            "RANKWIRE_COORDINATOR": self.address,
            "RANKWIRE_JOB": job,
            "RANKWIRE_RANK": str(rank),
            "RANKWIRE_WORLD_SIZE": str(size),
        }
        if certs or self.ca:
            place["RANKWIRE_CERTS"] = str(certs or self.certs("worker", tenant, job))
        return self.spawn(program or worker(), Worker, env={**place, **(env or {})})

    def job(self, tenant, job, size=1, *setup, **options):
        """The workers of a job that has formed. Each first runs the commands of `setup`."""
        workers = [self.worker(tenant, job, rank, size, **options) for rank in range(size)]
        for command in (*setup, "start"):
            together(workers, command)
        return workers

    def command(self, name, *args, by=("admin",)):
        """Runs `rankwire NAME` against the coordinator. `by` is a role, a tenant and a job."""
        return rankwire(name, "--coordinator", self.address, *self.flags(*by), *args)

    def status(self, *args, by=("admin",)):
        done = self.command("status", "--json", *args, by=by)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def jobs(self, *args, by=("admin",)):
        """The states of the workers of each job that is listed, by "tenant/job"."""
        return {
            f"{job['tenant']}/{job['job']}": {state: n for state, n in job["states"].items() if n}
            for job in self.status("--list", *args, by=by)["jobs"]
        }
