"""What each rank does in the jobs of suite.py."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bench.python.contenders import to_tensor
from bench.python.jobs import Place
from bench.python.workload import (
    MEASURED,
    MIB,
    PEER,
    WARM_UP,
    check,
    check_payload,
    echo,
    echo_time,
    median_time,
    new_array,
    numbers,
    numpy,
    small_call,
    stamp,
)
from bench.report import Figures

GIB = 1 << 30
PAYLOADS_MIB = (1, 10, 100, 1000)
DEPTHS = (10, 100, 1000, 10_000)

_PROBE_PERIOD = 0.001

# In the receiver.
_kept: list[Any] = []


def _peak_memory() -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def _reset_peak_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return _peak_memory()


def counting_array(size: int) -> Any:
    return numpy.arange(size // 8, dtype=numpy.int64)


def keep(array: Any) -> None:
    _kept.append(array)


def kept_is_whole(size: int) -> bool:
    """Compares it in pieces, so that the comparison takes no memory to speak of."""
    (array,), piece = _kept, 1 << 15
    return array.nbytes == size and all(
        numpy.array_equal(array[at : at + piece], numpy.arange(at, at + piece))
        for at in range(0, len(array), piece)
    )


def _probe(rpc: Any, finished: Callable[[], bool], due: float) -> list[float]:
    """Returns a delay for each period, so a stall counts for every call that it would hold up."""
    delays: list[float] = []
    while not delays or not finished():
        time.sleep(max(0, due - time.perf_counter()))
        small_call(rpc)
        answered = time.perf_counter()
        while due < answered:
            delays.append(answered - due)
            due += _PROBE_PERIOD
    return sorted(delays)


def transfer(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    array = counting_array(GIB)
    small_call(rpc)
    sender, receiver = _reset_peak_memory(), rpc.rpc_sync(PEER, _reset_peak_memory)

    def send() -> float:
        rpc.rpc_sync(PEER, keep, args=(array,))
        return time.perf_counter() - start

    with ThreadPoolExecutor(1) as thread:
        start = time.perf_counter()
        sending = thread.submit(send)
        delays = _probe(rpc, sending.done, start)
        took = sending.result()
    # First, since shared pages are not resident in the receiver until it has read them.
    check(rpc.rpc_sync(PEER, kept_is_whole, args=(GIB,)))
    return {
        "transfer": took,
        "p99": delays[len(delays) * 99 // 100],
        "worst": delays[-1],
        "sender": _peak_memory() - sender,
        "receiver": rpc.rpc_sync(PEER, _peak_memory) - receiver - GIB,
    }


def payloads(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    return {f"payload{size}": echo_time(rpc, new_array(size * MIB)) for size in PAYLOADS_MIB}


def _burst(rpc: Any, depth: int) -> float:
    sent = [next(numbers) for _ in range(depth)]
    start = time.perf_counter()
    futures = [rpc.rpc_async(PEER, echo, args=(number,)) for number in sent]
    replies = [future.wait() for future in futures]
    took = time.perf_counter() - start
    check(replies == sent)
    return took


def bursts(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    return {f"burst{depth}": median_time(partial(_burst, rpc, depth)) for depth in DEPTHS}


def all_to_all(
    rpc: Any, place: Place, keys: Iterable[str] = ("all_small", "all_tensor")
) -> Figures:
    """Returns this rank's calls a second. It calls every other rank at once, and waits for all."""
    others = [f"worker{(place.rank + step) % place.size}" for step in range(1, place.size)]
    tensor = to_tensor(rpc, new_array(MIB))

    def small() -> None:
        sent = [next(numbers) * place.size + place.rank for _ in others]
        futures = [rpc.rpc_async(to, echo, args=(n,)) for to, n in zip(others, sent, strict=True)]
        check([future.wait() for future in futures] == sent)

    def large() -> None:
        stamp(tensor)
        for future in [rpc.rpc_async(to, echo, args=(tensor,)) for to in others]:
            check_payload(future.wait(), tensor)

    def rate(step: Callable[[], None], span: float) -> float:
        place.meet()
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < span:
            step()
            steps += 1
        place.meet()  # So every rank divides by the time of the slowest.
        return steps * len(others) / (time.perf_counter() - start)

    steps, figures = {"all_small": small, "all_tensor": large}, {}
    for key in keys:
        rate(steps[key], WARM_UP)
        figures[key] = rate(steps[key], 2 * MEASURED)
    return figures


def idle(rpc: Any, place: Place) -> Figures:
    all_to_all(rpc, place)
    time.sleep(1)
    start, used = time.perf_counter(), time.process_time()
    time.sleep(3)
    return {"idle": (time.process_time() - used) / (time.perf_counter() - start)}
