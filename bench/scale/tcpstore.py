"""Joining through PyTorch's TCPStore in the way of Paddle's `init_rpc`: each rank connects, sets
its key, and gets every rank's key one by one. Prints the figure for the size in its argument."""

from __future__ import annotations

import pickle
import sys
import time
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed

from bench.processes import TIMEOUT
from bench.python.jobs import Place, run_job, run_suite
from bench.report import Figures
from bench.scale.simulated_job import split
from bench.scale.trials import PROCESSES
from tools.dev.process import DevError

WorkerInfo = namedtuple("WorkerInfo", ["name", "rank", "ip", "port"])


def _store(place: Place, *, serve: bool) -> Any:
    host, port = place.address.split(":")
    timeout = timedelta(seconds=TIMEOUT)
    return torch.distributed.TCPStore(host, int(port), is_master=serve, timeout=timeout)


@contextmanager
def _server(place: Place) -> Iterator[Any]:
    """The first process only serves, as a coordinator does."""
    yield _store(place, serve=True) if place.rank == 0 else None


def _record(rank: int) -> bytes:
    host = rank // 8
    ip = f"127.10.{host // 250}.{1 + host % 250}"
    return pickle.dumps(WorkerInfo(f"worker{rank}", rank, ip, 40000 + rank % 8))


def _exchange(size: int, _: Any, place: Place) -> Figures:
    """Compares the bytes, which is quicker than Paddle's unpickling."""
    records = {str(rank): _record(rank) for rank in range(size)}
    ranks = split(size, PROCESSES)[place.rank - 1] if place.rank > 0 else range(0)
    place.meet()
    start = time.monotonic()
    stores = [_store(place, serve=False) for _ in ranks]
    for rank, store in zip(ranks, stores, strict=True):
        store.set(str(rank), records[str(rank)])
    for store in stores:
        if any(store.get(key) != record for key, record in records.items()):
            raise DevError("TCPStore gave a wrong record")
    return {"start": start, "end": time.monotonic()}


def main() -> None:
    spans = run_job(1 + PROCESSES, _server, partial(_exchange, int(sys.argv[1])))[1:]
    print("join", max(span["end"] for span in spans) - min(span["start"] for span in spans))


if __name__ == "__main__":
    run_suite(main)
