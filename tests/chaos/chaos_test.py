"""A short run of the soak in bench/chaos, and its judge on records that are known to be bad."""

from pathlib import Path

import pytest
from support.command import binary

from bench.chaos import job, journal, network, suite
from bench.chaos.journal import Event, Loss, NetworkFault, Record
from tools.dev.process import DevError

STARTED = Record(Event.STARTED, 1, life=0, serial=1, time=100)
RAN = STARTED._replace(event=Event.RAN)
EMPTY = STARTED._replace(event=Event.EMPTY)
RAN_EMPTY = RAN._replace(serial=0)


def ended(status, time=200):
    return STARTED._replace(event=Event.COMPLETED, detail=status, time=time)


def soak(faults):
    result = suite.soak(Path(binary("bench/chaos/worker")), 3, 1, list(faults), pace=0.2)
    assert result.audit.faults == []
    assert result.injected.keys() == faults.keys()
    return result


def test_calls_keep_their_promises_through_a_kill_and_both_kinds_of_freeze():
    result = soak(suite.PROCESS_FAULTS)
    for status in (journal.OK, journal.FAILED, journal.TIMED_OUT, journal.CANCELLED, journal.LOST):
        assert result.audit.outcomes[status] > 0


@pytest.mark.alone  # After each reset, dozens of handshakes must fit into a heartbeat timeout.
def test_no_call_fails_and_nobody_is_lost_through_resets_and_cuts():
    if reason := network.why_unavailable():
        pytest.skip(reason)
    result = soak(suite.NETWORK_FAULTS)
    assert result.resets[job.CONTROL] > 0
    assert result.resets[job.CALLS] > 0
    assert result.audit.outlasted_large > 0


def test_a_worker_that_fails_has_its_output_shown(tmp_path):
    program = tmp_path / "worker"
    program.write_text('#!/bin/sh\necho "life $3 gives up" >&2\nexit 1\n')
    program.chmod(0o755)
    with pytest.raises(DevError, match=r"life 0 ended with status 1; .*\nlife 0 gives up"):
        suite.soak(program, 1, 1, list(suite.PROCESS_FAULTS))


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
        ([ended(journal.LOST)], "no loss explains"),
        ([RAN, ended(journal.UNAVAILABLE)], "no loss explains; it met a reset"),
        ([ended(journal.ABORTED)], "no loss explains"),
        ([EMPTY, RAN_EMPTY, RAN_EMPTY, ended(journal.OK)], "ran 2 empty requests"),
        ([RAN, ended(journal.OK), STARTED._replace(event=Event.SAW_LOST)], "was healthy"),
    ],
)
def test_the_judge_names_a_broken_promise(records, fault):
    # Neither this loss nor its death is an excuse: it came later, and to another worker.
    later = Loss(worker=4, life=4, begin=500, end=600, killed=True)
    # Nor is a fault of the network, ever.
    reset = NetworkFault("a reset", begin=100, end=150)
    (found,) = journal.audit([STARTED, *records], [later], range(0), [reset]).faults
    assert fault in found


@pytest.mark.parametrize(("begin", "times"), [(300, [310, 900]), (10, [900])])
def test_a_true_loss_does_not_excuse_a_false_report_of_the_replacement(begin, times):
    loss = Loss(worker=4, life=4, begin=begin, end=begin + 50, killed=True)
    reports = [Record(Event.SAW_LOST, 4, life=0, serial=0, time=time) for time in times]
    records = [STARTED, RAN, ended(journal.OK), *reports]
    assert journal.audit(records[:-1], [loss], steady=range(0)).faults == []
    (found,) = journal.audit(records, [loss], steady=range(0)).faults
    assert "was healthy" in found


def test_only_replies_to_calls_that_met_a_network_fault_count_as_outlasting_it():
    def outlasted(status, begin, end):
        records = [STARTED, RAN, ended(status)]
        return journal.audit(records, [], range(0), [NetworkFault("a cut", begin, end)]).outlasted

    assert outlasted(journal.OK, 150, 160) == 1
    assert outlasted(journal.OK, 10, 90) == outlasted(journal.OK, 210, 300) == 0
    assert outlasted(journal.TIMED_OUT, 150, 160) == 0


def test_a_rising_floor_is_growth_and_a_peak_is_not():
    usage = {(suite.DESCRIPTORS, 0): [20, 30, 40, 20], (suite.DESCRIPTORS, 1): [20, 21, 22, 23]}
    assert list(suite.growth(usage)) == ["worker 1 grew in descriptors: 20, 21, 22, 23"]
