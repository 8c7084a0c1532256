"""Workers that send large payloads, and what /proc shows of the memory that they share."""

import os
from contextlib import suppress
from pathlib import Path

from support.cluster import together
from support.command import binary

KIB = 1 << 10
MIB = 1 << 20
LABEL = "/memfd:rankwire-"


def payload_worker(*commands):
    return [binary("tests/common/transport/shm/payload_worker"), *commands]


def start(workers):
    for command in ("set heartbeat_timeout=3600", "create", "serve", "start"):
        together(workers, command)
    return workers


def leave(*workers):
    """A sanitizer's finding, a leak included, changes the status."""
    for each in workers:
        each.do("drop")
        each.process.stdin.close()
    for each in workers:
        assert each.wait() == 0, each.log


def addresses(answer, seeds):
    """Where the payloads of an answer lie. They must be whole, aligned, and have these seeds."""
    words = [word.partition("@") for word in answer.split()]
    assert [seed for seed, _, _ in words] == list(map(str, seeds))
    found = [int(address, 16) for _, _, address in words]
    assert all(address % 64 == 0 for address in found)
    return found


def send_payloads(sender, to, function, size, seeds):
    """Sends a payload for each of a range of seeds, and returns where each arrived."""
    return addresses(
        sender.do(f"send_payloads {to} {function} {size} {seeds[0]} {len(seeds)}"), seeds
    )


def mappings(pid):
    """The range and the permissions of each mapping of a region."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return [
        (range(*(int(end, 16) for end in words[0].split("-"))), words[1])
        for words in lines
        if LABEL in words[-2]
    ]


def in_place(worker, found):
    """Whether each of these addresses is in shared memory."""
    ranges = [span for span, _ in mappings(worker.process.pid)]
    return [any(address in span for span in ranges) for address in found]


def regions(pid):
    """The size, and the bytes in use, of each region that a process has open, by its path."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith(LABEL):
                status = path.stat()
                found[path] = (status.st_size, status.st_blocks * 512)
    return found


def segments(worker):
    """The bytes in use in each of its connections' regions."""
    return [used for size, used in regions(worker.process.pid).values() if size > MIB]
