"""Prints the figures of small calls with TLS. It is a program of its own, and imports no
framework, so that PYTHONPATH can choose the build that it measures."""

from __future__ import annotations

from functools import partial
from typing import Any

from bench.python.jobs import Place, run_job, run_suite
from bench.python.ours import join_rankwire
from bench.python.workload import call_rate, median_time, small_call
from bench.report import Figures


def _work(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    return {"small": median_time(partial(small_call, rpc)), "pipelined": call_rate(rpc, 128)}


def main() -> None:
    for key, value in run_job(2, partial(join_rankwire, transport="grpc"), _work)[0].items():
        print(key, value)


if __name__ == "__main__":
    run_suite(main)
