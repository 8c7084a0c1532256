"""Jobs whose ranks are forked from this process, so that it imports the frameworks only once."""

from __future__ import annotations

import gc
import multiprocessing
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from bench.processes import free_address
from bench.report import Figures
from tools.dev.process import DevError

_TIMEOUT = 180

fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    # Where rank 0 is to listen.
    address: str
    # A barrier that belongs to no contender.
    meet: Callable[[], object]


# Joins a job, and gives the interface under test.
Join = Callable[[Place], AbstractContextManager[Any]]
Work = Callable[[Any, Place], Figures]


def _rank(join: Join, work: Work, place: Place, parent: Connection) -> None:
    with join(place) as interface:
        place.meet()
        figures = work(interface, place)
        place.meet()
    parent.send(figures)


def run_job(size: int, join: Join, work: Work) -> list[Figures]:
    """Returns each rank's figures. A rank that has finished sleeps, and serves the others."""
    # Or each rank's first full collection would copy every page of the frameworks' objects.
    gc.freeze()
    sys.stdout.flush()
    address, barrier = free_address(), fork.Barrier(size)
    ranks, pending, results = [], {}, {}
    try:
        for rank in range(size):
            reader, writer = fork.Pipe(duplex=False)
            place = Place(rank, size, address, barrier.wait)
            ranks.append(fork.Process(target=_rank, args=(join, work, place, writer)))
            ranks[-1].start()
            writer.close()
            pending[reader] = rank
        while pending:
            ready = wait(list(pending), _TIMEOUT)
            if not ready:
                raise DevError(f"ranks {list(pending.values())} did not finish in {_TIMEOUT} s")
            for reader in [each for each in pending if each in ready]:
                rank = pending.pop(reader)
                try:
                    results[rank] = reader.recv()
                except EOFError:
                    raise DevError(f"rank {rank} failed") from None
    finally:
        for child in ranks:
            child.kill()
            child.join()
    return [results[rank] for rank in range(size)]


def run_suite(main: Callable[[], None]) -> None:
    try:
        main()
    except DevError as error:
        sys.exit(f"dev: {error}")
