"""`rankwire trace` on C workers. Steps and coroutines are in tests/python."""

import subprocess

import pytest
from support.cluster import Cluster, together
from support.command import rankwire, wait_until, worker
from support.standard_client import connect, outcome
from support.traces import recording, select

TRACE = "/rankwire.v1.Inspector/Trace"
AHEAD = ["unshare", "--map-root-user", "--time", "--monotonic", "86400"]


def test_calls_handlers_and_open_waits_are_in_one_timeline(tmp_path, transport):
    with Cluster(tmp_path, secret=True) as cluster:
        first, second = cluster.start().job("default", "train", 2)
        first.do("call 1 size")
        second.do("begin 0 hold")
        wait_until(lambda: first.do("holding") == "1")
        with recording(tmp_path / "trace", "--coordinator", cluster.address) as trace:
            first.do("release")
            second.do("result")
            together([first, second], "barrier")
            first.do("call 1 echo")
            assert first.ask('call 1 a"b\\').startswith("NOT_FOUND")
            second.tell("get never")
            wait_until(lambda: "never" in cluster.command("status").stdout)
        assert trace.status == 0, trace.log
    assert [(span.name, span.args) for span in select(trace.spans, "call", 0)] == [
        ("echo", {"began": "here", "worker": "worker1"}),
        ('a"b\\', {"began": "here", "worker": "worker1", "error": "NOT_FOUND"}),
    ]
    for kind, rank in (("call", 1), ("handler", 0)):
        (held,) = select(trace.spans, kind, rank)
        assert (held.name, held.args["began"]) == ("hold", "earlier")
    (echo,) = select(trace.spans, "handler", 1)
    assert (echo.name, echo.args["worker"], echo.track[:7]) == ("echo", "worker0", "thread ")
    waits = select(trace.spans, "wait", 1)
    assert any("barrier" in span.name for span in waits)
    assert waits[-1].name.endswith(" never")
    assert {span.track for span in waits} == {"main thread"}


def test_a_worker_whose_clock_is_a_day_ahead_is_put_on_the_common_one(cluster):
    probe = subprocess.run([*AHEAD, "--fork", "true"], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        pytest.skip(f"cannot make a time namespace: {probe.stderr.strip()}")
    cluster.start()
    programs = [worker(), [*AHEAD, "--fork", "--kill-child", *worker()]]
    workers = [cluster.worker("vision", "train", i, 2, program=programs[i]) for i in range(2)]
    together(workers, "start")
    flags = ["--coordinator", cluster.address, *cluster.flags("observer", "vision")]
    with recording(cluster.folder / "trace", *flags) as trace:
        for _ in range(20):
            workers[0].do("call 1 echo")
    calls, handlers = select(trace.spans, "call", 0), select(trace.spans, "handler", 1)
    assert len(calls) == 20
    # The error is at most half of the best round trip, in microseconds, on however busy a machine.
    for call, handler in zip(calls, handlers, strict=True):
        assert call.start - 20_000 < handler.start < call.end + 20_000


def test_a_recording_expires_and_gives_way_to_the_next(cluster):
    (only,) = cluster.start().job("vision", "train")
    flags = ["--coordinator", cluster.address, *cluster.flags("observer", "vision")]
    place = (only.do("address"), "train.vision.rankwire", cluster.ca)
    with connect(*place, cluster.certs("observer", "vision")) as channel:
        with recording(cluster.folder / "trace", *flags) as trace:
            assert outcome(channel, TRACE, {"trace_id": 1, "record_seconds": 600})[0] == "OK"
        assert trace.status == 1
        assert '"worker0" is not in the trace: it refused: it no longer records' in trace.log
        collect = {"trace_id": 1, "collect": True}
        assert [outcome(channel, TRACE, collect)[0] for _ in range(2)] == ["OK", "ABORTED"]

        def expires():
            assert outcome(channel, TRACE, {"trace_id": 1, "record_seconds": 1e-6})[0] == "OK"
            return outcome(channel, TRACE, collect)[0] == "ABORTED"

        wait_until(expires)

    unwritable = rankwire("trace", *flags, "--out", cluster.folder / "missing/trace")
    assert (unwritable.returncode, "cannot write" in unwritable.stderr) == (1, True)
    full = rankwire("trace", *flags, "--seconds", 0.01, "--out", "/dev/full")
    assert (full.returncode, "cannot write all" in full.stderr) == (1, True)


@pytest.mark.parametrize("seconds", ["0", "nan", "5s", "3601"])
def test_a_wrong_length_is_wrong_usage(seconds, tmp_path):
    done = rankwire("trace", "--seconds", seconds, "--out", tmp_path / "trace")
    assert (done.returncode, "--seconds" in done.stderr) == (2, True)
