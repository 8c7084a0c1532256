"""Memory stays flat over many calls and remote references."""

import signal

import pytest


def test_many_calls_leave_memory_and_reference_counts_flat(start, ordinary_allocator):
    caller, callee = start("leaks.many_calls", 2)
    # Each stretch gets its own time limit, for a busy machine.
    for made in range(0, 100_000, 10_000):
        caller.await_line(f"made {made} of 100000")
    assert "scenario complete" in caller.finish()
    assert "scenario complete" in callee.finish()


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_many_references_leave_the_owners_memory_flat_though_a_holder_is_killed(
    start, count, ordinary_allocator
):
    # What malloc caches for each thread would add a megabyte or two of noise.
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"
    *survivors, holder = start("references.many", 4, count, GLIBC_TUNABLES=tunables)
    # Each stretch gets its own time limit, for a busy machine.
    for name in ["worker2", "worker3"]:
        for made in range(0, count // 2, 2000):
            survivors[0].await_line(f"made {made} for {name}")
    for each in survivors:
        assert "scenario complete" in each.finish()
    holder.finish(-signal.SIGKILL)
