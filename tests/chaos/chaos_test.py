"""A short run of the soak in bench/chaos, and its judge on records that are known to be bad."""

from pathlib import Path

import pytest
from support.command import binary

from bench.chaos import journal, suite
from bench.chaos.journal import Event, Loss, Record

STARTED = Record(Event.STARTED, 1, life=0, serial=1, time=100)
RAN = STARTED._replace(event=Event.RAN)
EMPTY = STARTED._replace(event=Event.EMPTY)
RAN_EMPTY = RAN._replace(serial=0)


def ended(status, time=200):
    return STARTED._replace(event=Event.COMPLETED, detail=status, time=time)


def test_calls_keep_their_promises_through_a_kill_and_both_kinds_of_freeze():
    result = suite.soak(Path(binary("bench/chaos/worker")), seed=3, seconds=1)
    assert result.audit.faults == []
    assert result.injected.keys() == suite.FAULTS.keys()
    for status in (journal.OK, journal.FAILED, journal.TIMED_OUT, journal.CANCELLED, journal.LOST):
        assert result.audit.outcomes[status] > 0


@pytest.mark.parametrize(
    ("records", "fault"),
    [
        ([RAN, RAN, ended(journal.OK)], "ran 2 times"),
        ([RAN, ended(journal.OK), ended(journal.TIMED_OUT)], "completed 2 times"),
        ([RAN], "never completed"),
        ([RAN, ended(journal.OK, time=60_100)], "took 60000 ms"),
        ([ended(journal.OK)], "never ran"),
        ([RAN, ended(journal.ABORTED)], "told that it had not"),
        ([RAN._replace(detail=2), ended(journal.OK)], "astray"),
        ([ended(journal.LOST)], "no fault explains"),
        ([EMPTY, RAN_EMPTY, RAN_EMPTY, ended(journal.OK)], "ran 2 empty requests"),
        ([RAN, ended(journal.OK), STARTED._replace(event=Event.SAW_LOST)], "was healthy"),
    ],
)
def test_the_judge_names_a_broken_promise(records, fault):
    # Neither this loss nor its death is an excuse: it came later, and to another worker.
    later = Loss(worker=4, life=4, begin=500, end=600, killed=True)
    (found,) = journal.audit([STARTED, *records], [later], steady=range(0)).faults
    assert fault in found


def test_a_rising_floor_is_growth_and_a_peak_is_not():
    usage = {(suite.DESCRIPTORS, 0): [20, 30, 40, 20], (suite.DESCRIPTORS, 1): [20, 21, 22, 23]}
    assert list(suite.growth(usage)) == ["worker 1 grew in descriptors: 20, 21, 22, 23"]
