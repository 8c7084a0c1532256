"""`rankwire stack` and `rankwire trace` on Python workers, and the stack of one that is blamed."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import succeed, wait_until
from support.traces import recording, select

PROGRAM = Path(__file__).with_name("programs") / "inspected.py"
HELD = "  A thread holds the GIL, and has not released it.\n"


def outline(text):
    """The headings, and the functions of the test's program."""
    lines = [line.strip() for line in text.splitlines()]
    kept = [line for line in lines if "inspected.py" in line or not line.startswith("File")]
    return [re.sub(r'^File ".*", line \d+ in ', "", line) for line in kept]


def await_stack(address, expected, *workers):
    """A busy machine can keep the GIL from any worker, and a thread may not have blocked yet."""
    seen = []

    def matches():
        seen[:] = outline(succeed("stack", "--coordinator", address, *workers))
        print(seen)
        return seen == expected

    wait_until(matches)


def check_folding(start, address, python):
    workers = start("inspected.folded", 3, pythons=[python] * 3, RANKWIRE_MASTER=address)
    for each in workers:
        each.await_line("waiting")
    held = [HELD.strip(), "Thread:", "load_batches", "Main thread:", "<module>", "folded"]
    free = [r'Thread "loader-0\x1b[2J\x0a":', "load_batches", "Main thread:", "<module>", "folded"]
    free += ["descend (301 times)", "<lambda>", "await_input"]
    await_stack(address, ["rank 2 (worker2):", *held, "await_input", "", "ranks 0, 1:", *free])
    await_stack(address, ["rank 2 (worker2):", *held, "await_input"], "2")
    threads = Path(f"/proc/{workers[2].process.pid}/task").glob("*/comm")
    assert [name.read_text() for name in threads].count("rw-stack\n") == 1
    for each in workers:
        each.process.stdin.close()
    for each in workers:
        assert "scenario complete" in each.finish()


def test_like_workers_are_folded_and_one_that_holds_the_gil_is_not_disturbed(
    start, reserve_address
):
    check_folding(start, reserve_address(), sys.executable)


def test_a_worker_answers_while_its_one_handler_holds_the_gil(start, reserve_address, transport):
    address = reserve_address()
    workers = start("inspected.held_by_a_handler", 2, RANKWIRE_MASTER=address)
    workers[1].await_line("waiting")
    main = ["Main thread:", "<module>", "held_by_a_handler"]
    await_stack(address, ["rank 1 (worker1):", HELD.strip(), "Thread:", "await_input", *main], "1")
    for each in reversed(workers):
        assert "scenario complete" in each.finish()


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_worker_that_is_blamed_and_evicted_logs_its_stack(launch, library):
    program = [sys.executable, PROGRAM, "blamed", library]
    job = launch("-n", 2, "--evict-stalled", "--stall-timeout", 0.5, "--", *program)
    assert job.wait() != 0
    lines = re.findall(r"(?m)^\[1\] rankwire: warning: (.*)$", job.output + job.log)
    at = lines.index("  Main thread:")
    assert any("the job waits for this worker" in line for line in lines[:at])
    assert library == "CDLL" or HELD.rstrip() in lines
    assert outline("\n".join(lines[at + 1 :]))[:3] == ["<module>", "blamed", "await_input"]


def test_frames_that_change_under_a_held_gil_do_the_worker_no_harm(start, reserve_address):
    address = reserve_address()
    (worker,) = start("inspected.churning", 1, RANKWIRE_MASTER=address)
    worker.await_line("waiting")
    for _ in range(3):
        assert HELD in succeed("stack", "--coordinator", address)
    worker.process.send_signal(signal.SIGUSR1)
    assert "scenario complete" in worker.finish()


def test_the_reply_is_bounded_and_keeps_the_main_thread(start, reserve_address):
    address = reserve_address()
    (worker,) = start("inspected.crowded", 1, RANKWIRE_MASTER=address)
    worker.await_line("waiting")

    def with_gil():
        text = succeed("stack", "--coordinator", address)
        return HELD not in text and text

    text = wait_until(with_gil)
    assert len(text) < 300_000
    assert "Threads that are left out, for lack of room" in text
    assert outline(text)[-4:] == ["Main thread:", "<module>", "crowded", "await_input"]
    assert "scenario complete" in worker.finish()


def test_on_a_python_that_is_read_through_a_signals_handler(start, reserve_address, cpu_pytorch):
    subprocess.check_call(
        [cpu_pytorch.executable, "-c", "import sys; assert sys.version_info >= (3, 13)"]
    )
    check_folding(start, reserve_address(), cpu_pytorch.executable)


def test_a_trace_has_steps_and_names_python_functions(start, reserve_address, tmp_path):
    address = reserve_address()
    workers = start("inspected.traced", 2, RANKWIRE_MASTER=address)
    for each in workers:
        each.await_line("ready")
    with recording(tmp_path / "trace", "--coordinator", address) as trace:
        for each in workers:
            each.process.stdin.write(b"\n")
            each.process.stdin.flush()
        for each in workers:
            each.await_line("done")
    assert trace.status == 0, trace.log
    for rank in range(2):
        steps = select(trace.spans, "step", rank)
        assert [(step.track, step.args["number"]) for step in steps] == [
            ("steps", number) for number in (2, 3, 4)
        ]
        for kind in ("call", "handler"):
            names = [span.name for span in select(trace.spans, kind, rank)]
            assert names.count("scenario.echo") == 4
    gets = [span for span in select(trace.spans, "wait", 1) if span.track.startswith("thread ")]
    assert sorted(span.name[-1] for span in gets) == ["a", "b"]
    # Two coroutines of one thread wait in turns that do not nest.
    waits = [span for span in select(trace.spans, "wait", 0) if span.name.endswith(".get")]
    assert [span.track for span in waits] == ["main thread", None]
