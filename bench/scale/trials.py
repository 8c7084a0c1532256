"""What is done to a job on one coordinator. Each trial has new processes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.processes import free_address
from bench.report import Figures
from bench.scale.simulated_job import Members, StepError, split
from bench.scale.testbed import Coordinator, Testbed
from tools.dev.process import say

PROCESSES = 4
BARRIER_SECONDS = 2
FEWEST_BARRIERS = 7


@contextmanager
def counting_losses(members: Members, figures: Figures) -> Iterator[None]:
    """A false loss fails the steps after it. That is a result, and the trial ends there."""
    try:
        yield
    except StepError as error:
        if not members.false_losses:
            raise
        say(str(error))
    figures["false_losses"] = members.false_losses


def barrier_times(members: Members) -> list[float]:
    members.barrier()
    times: list[float] = []
    while len(times) < FEWEST_BARRIERS or sum(times) < BARRIER_SECONDS:
        times.append(members.barrier().until("done"))
    return times


def _join(members: Members, coordinator: Coordinator) -> Figures:
    before = coordinator.cpu_time()
    step = members.form()
    return {
        "join": step.until("done"),
        "join_cpu": coordinator.cpu_time() - before,
        "connecting": step.until("connected"),
        "sending_table": step.until("table") - step.until("connected"),
        "reading": step.total("reading"),
        "table_bytes": step.most("table_bytes"),
    }


def _barriers(members: Members, coordinator: Coordinator) -> Figures:
    before = coordinator.cpu_time()
    times = barrier_times(members)
    used = coordinator.cpu_time() - before
    return {"barrier": statistics.median(times), "barrier_cpu": used / (len(times) + 1)}


def _idle(members: Members, coordinator: Coordinator) -> Figures:
    # Two rounds of the rarest heartbeats.
    seconds = max(3, members.size / 1000)
    shares = {True: 0.0, False: 0.0}
    for quiet in (False, True, True, False):
        members.set_quiet(quiet)
        time.sleep(seconds / 2)
        before = coordinator.cpu_time()
        time.sleep(seconds)
        shares[quiet] += (coordinator.cpu_time() - before) / seconds / 2
    return {
        "idle_cpu": shares[False],
        "reports_cpu": shares[False] / shares[True] - 1,
        "steady": coordinator.memory("VmRSS"),
    }


def _regroup(members: Members, coordinator: Coordinator) -> Figures:
    before = coordinator.cpu_time()
    seconds = members.form().until("done")
    return {"regroup": seconds, "regroup_cpu": coordinator.cpu_time() - before}


def life(testbed: Testbed, ranks: int) -> Figures:
    """The job joins, meets, idles, loses its last rank, regroups and leaves."""
    with ExitStack() as stack:
        coordinator = testbed.coordinator(stack, ranks, free_address())
        shares = [*split(ranks - 1, PROCESSES), range(ranks - 1, ranks)]
        members = testbed.members(stack, [coordinator], shares)
        figures: Figures = {"empty": coordinator.memory("VmRSS")}
        with counting_losses(members, figures):
            for phase in (_join, _barriers, _idle):
                figures |= phase(members, coordinator)
            figures["loss"] = members.kill(1).until("done")
            figures |= _regroup(members, coordinator)
            figures["leave"] = members.leave().until("done")
        figures["peak"] = coordinator.memory("VmHWM")
    return figures


def halving(testbed: Testbed, ranks: int) -> Figures:
    """Half of the job is killed at once, and the rest must be able to go on."""
    with ExitStack() as stack:
        coordinator = testbed.coordinator(stack, ranks, free_address())
        members = testbed.members(stack, [coordinator], split(ranks, PROCESSES))
        figures: Figures = {}
        with counting_losses(members, figures):
            members.form()
            figures["halving"] = members.kill(PROCESSES // 2).until("done")
            members.form()
            members.barrier()
    return figures
