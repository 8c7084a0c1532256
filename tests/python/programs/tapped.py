"""A job in which rank 0 runs the taps through which every call to rank 1 goes."""

import contextlib
import os
import random
import zlib

from scenario import RANK, WAIT_LIMIT, wait_until
from support.tap import Tap, in_front_of

import rankwire
from rankwire import rpc_async, rpc_sync

MIB = 1 << 20
MARKER = b"what nobody on the path may read"
LISTEN, BULK = os.environ["CALLEE_LISTEN"], os.environ["CALLEE_BULK"]
BULK_PORT = int(BULK.rsplit(":", 1)[1])
SHARED = os.environ.get("RANKWIRE_TRANSPORT") != "grpc"

_noise = random.Random(0).randbytes(MIB + 1)


def contents(key, size):
    """No two chunks of it are alike, nor is it like that of another key."""
    start = zlib.crc32(key.encode()) % MIB
    return (_noise * (size // MIB + 2))[start : start + size]


def runs(key):
    return rankwire.store().add(f"runs of {key}", 0)


def exchange(key, request, reply_size, held=False):
    rankwire.store().add(f"runs of {key}", 1)
    assert request == contents(key, len(request))
    if held:
        rankwire.store().wait(f"release {key}")
    return contents(f"reply to {key}", reply_size)


class Call:
    """A call to rank 1 under way, which checks both its payloads and counts its runs."""

    made = 0

    def __init__(self, request=10, reply=10, held=False, timeout=WAIT_LIMIT):
        Call.made += 1
        self.key, self._reply = f"call {Call.made} of {RANK}", reply
        arguments = self.key, contents(self.key, request), reply, held
        self.future = rpc_async(1, exchange, arguments, timeout=timeout)

    def begun(self):
        wait_until(lambda: runs(self.key))
        return self

    def release(self):
        rankwire.store().set(f"release {self.key}", "")
        return self

    def check(self):
        assert self.future.wait() == contents(f"reply to {self.key}", self._reply)
        assert runs(self.key) == 1


class Path:
    def __init__(self):
        self.stream, self.bulk = Tap(LISTEN, MARKER), Tap(BULK, MARKER)

    def avoids_the_stream(self, size=2 * MIB):
        before = self.stream.carried
        Call(size, size).check()
        return self.stream.carried - before < MIB // 16

    def await_bulk(self, size=2 * MIB):
        """Until there is a bulk connection, large payloads go on the stream."""
        wait_until(lambda: self.avoids_the_stream(size))

    def interrupt(self):
        """Returns once the caller has seen its stream break. It gets no new one until `resume`."""
        accepted = self.stream.accepted
        self.stream.pause()
        self.stream.cut()
        wait_until(lambda: self.stream.accepted > accepted)

    def stuck(self, request=4 * MIB, reply=10, **options):
        """A call whose large payload has got a part of its way, until `bulk.resume`."""
        self.await_bulk()
        self.bulk.pause_after(MIB)
        call = Call(request, reply, **options)
        wait_until(lambda: self.bulk.paused)
        return call


def join(**settings):
    """Returns the path at rank 0."""
    path = Path() if RANK == 0 else None
    if RANK == 1:
        settings.update(listen=LISTEN, advertise=in_front_of(LISTEN), bulk_port=BULK_PORT)
    rankwire.init(**{"heartbeat_timeout": 3600, **settings})
    return path


def run_checks(*checks, **settings):
    """Rank 0 runs each with the path, and then the job shuts down in good order."""
    path = join(**settings)
    for check in checks if RANK == 0 else ():
        print(check.__name__)
        check(path)
    rankwire.barrier()
    rankwire.shutdown(timeout=WAIT_LIMIT)


def callee_pid():
    return rpc_sync(1, os.getpid)


def thread_names(pid):
    names = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/comm") as name:
            names.append(name.read().strip())
    return names
