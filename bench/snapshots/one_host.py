"""The rows on one host: a value to three workers beside Ray, and how long `publish` blocks."""

from __future__ import annotations

import importlib
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence

from bench.report import Figures
from bench.snapshots import rank, weights
from bench.snapshots.job import on_this_host
from bench.snapshots.links import SETTLE, send_version
from bench.snapshots.ray_worker import Worker

WORKERS = 3
# Each case's name: whether it is of PyTorch, and whether it is copied into an existing model.
CASES = {
    "numpy": (False, False),
    "numpy_into": (False, True),
    "torch": (True, False),
    "torch_into": (True, True),
}
# The first four allocate and map the memory that the others can reuse.
_VERSIONS = range(1, 8)


def _steady(times: Sequence[float]) -> float:
    return statistics.median(times[4:])


def _summary(case: str, times: Sequence[float]) -> Figures:
    # Only in its first case is Ray's store as fresh as each of our jobs is.
    return {case: _steady(times)} | ({"first": times[0]} if case == "numpy" else {})


def with_snapshots(size: int) -> Figures:
    figures: Figures = {}
    for case, (pytorch, in_place) in CASES.items():
        with on_this_host(WORKERS + 1) as job:
            job.join(rank.join)
            job.run(job.ranks if in_place else [0], rank.make_model, size, pytorch)
            sent = [send_version(job, n, in_place=in_place, read=not in_place) for n in _VERSIONS]
        figures |= _summary(case, [each["time"] for each in sent])
        figures[f"{case}_blocked"] = _steady([each["blocked"] for each in sent])
    return figures


def _drive_ray(size: int, zero_copy: bool) -> Figures:
    os.environ["HOME"] = tempfile.gettempdir()  # Ray keeps a token there.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = str(int(zero_copy))
    ray = importlib.import_module("ray")
    ray.init(
        address="local",
        num_cpus=WORKERS,
        object_store_memory=max(6 * size, 100 << 20),
        include_dashboard=False,
        logging_level="error",
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    warnings.filterwarnings("ignore", "Zero-copy tensor serialization")
    figures: Figures = {}
    try:
        workers = [ray.remote(Worker).remote() for _ in range(WORKERS)]
        for case, (pytorch, in_place) in CASES.items():
            if zero_copy and not pytorch:
                continue
            ray.get([each.reset.remote(size if in_place else 0, pytorch) for each in workers])
            model, times, blocked = weights.make(size, pytorch=pytorch), [], []
            for _ in _VERSIONS:
                weights.change(model)
                time.sleep(SETTLE)  # As ours has. Ray frees the last version meanwhile.
                start = time.monotonic()
                reference = ray.put(model)
                blocked.append(time.monotonic() - start)
                ends = ray.get([each.receive.remote(reference, in_place) for each in workers])
                times.append(max(ends) - start)
                del reference
                sums = ray.get([each.checksums.remote() for each in workers])
                weights.require_equal(weights.checksums(model), dict(enumerate(sums, 1)))
            figures |= _summary(case, times) | {f"{case}_blocked": _steady(blocked)}
    finally:
        ray.shutdown()
    return figures


def with_ray(size: int, *, zero_copy: bool) -> Figures:
    """`zero_copy` is Ray's option to give PyTorch tensors that must not be written to."""
    with on_this_host(1) as job:
        return dict(job.run([0], _drive_ray, size, zero_copy)[0])


def _time_versions(send: Callable[[], object]) -> Figures:
    times: dict[int, list[float]] = {weights.TENSORS: [], 1: []}
    for changed, seconds in times.items():
        for _ in _VERSIONS:
            rank.change(changed)
            start = time.monotonic()
            send()
            seconds.append(time.monotonic() - start)
    whole = times[weights.TENSORS]
    return {"first": whole[0], "steady": _steady(whole), "one_changed": _steady(times[1])}


def _time_copies() -> Figures:
    copy: weights.Weights = {}

    def send() -> None:
        if copy:
            weights.copy_into(copy, rank.model)
        else:
            copy.update({key: array.copy() for key, array in rank.model.items()})

    figures = _time_versions(send)
    weights.require_equal(rank.checksums(), {0: weights.checksums(copy)})
    return figures


def copy_time(size: int) -> Figures:
    with on_this_host(1) as job:
        job.run([0], rank.make_model, size)
        return dict(job.run([0], _time_copies)[0])


def publish_time(size: int) -> Figures:
    """Nobody fetches until the last version, which is checked."""
    with on_this_host(2) as job:
        job.join(rank.join)
        job.run([0], rank.make_model, size)
        figures = dict(job.run([0], _time_versions, rank.publish)[0])
        job.run([1], rank.fetch, 0)
        sums = job.run(job.ranks, rank.checksums)
    weights.require_equal(sums[0], sums)
    return figures
