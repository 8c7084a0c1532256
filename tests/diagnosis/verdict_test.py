"""A job that is stuck says on whom, in `rankwire status` and in its log, and can evict that one."""

import json
import re
from pathlib import Path

import pytest
from support.command import succeed, wait_until

PROGRAM = Path(__file__).with_name("programs") / "stuck.py"
WAITED = r"waited [\d.]+ m?s"


@pytest.fixture
def stuck(launch, tmp_path, monkeypatch):
    def start(python, scenarios, *flags):
        for name, value in python.variables().items():
            monkeypatch.setenv(name, value)
        return launch("-n", 3, *flags, "--", python.executable, PROGRAM, tmp_path, *scenarios)

    return start


def await_status(job, pattern):
    """A slow start may give other verdicts first."""
    seen = []

    def matching():
        assert job.process.poll() is None, job.log
        status = json.loads(succeed("status", "--json", "--coordinator", job.coordinator))
        if status["verdict"] not in seen:
            seen.append(status["verdict"])
            print(status["verdict"])
        return re.fullmatch(pattern, "\n".join(status["verdict"])) and status

    return wait_until(matching)


def check_each(job, folder, verdicts):
    for scenario, (pattern, blocking) in verdicts.items():
        assert await_status(job, pattern)["blocking"] == blocking
        (folder / scenario).touch()
        job.await_output(f"ended {scenario}\n", 3)
    assert job.wait() == 0, job.log


IN_CALL = rf'(.*; )?rank 0 has {WAITED} in call "__main__.%s" for rank 1, whose handler has not .*'
FOR_ANYONE = rf"ranks 0 and 2 have {WAITED} in %s for rank 1, the only worker that is not waiting"
NOT_ENTERED = rf"ranks 0 and 2 have {WAITED} in %s for rank 1, which has not entered it"


def test_each_kind_of_wait_names_the_worker_that_it_is_for(stuck, plain, tmp_path, transport):
    verdicts = {
        "call": (IN_CALL % "hang", [1]),
        "call_by_futures": (IN_CALL % "hang_for_futures", [1]),
        "call_by_await": (IN_CALL % "hang_for_await", [1]),
        "cycle": (rf"a cycle of calls: rank \d has {WAITED} in call .* for rank \d", [0, 1]),
        "store": (FOR_ANYONE % 'store.get "key"', [1]),
        "fetch": (FOR_ANYONE % 'fetch "policy"', [1]),
    }
    check_each(stuck(plain, verdicts, "--stall-timeout", 0.5), tmp_path, verdicts)


def test_with_no_option_status_names_the_culprit_and_what_the_others_wait_in(
    stuck, plain, tmp_path
):
    job = stuck(plain, ["barrier"])
    status = await_status(job, NOT_ENTERED % 'barrier "<b>.*"')
    assert (status["blocking"], status["slow"]) == ([1], [])
    assert [bool(each["waits_in"]) for each in status["workers"]] == [True, False, True]
    assert status["workers"][0]["waited"] > 0.4
    text = succeed("status", "--coordinator", job.coordinator)
    assert text.endswith("for rank 1, which has not entered it\n")
    (tmp_path / "barrier").touch()
    assert job.wait() == 0


def test_the_log_has_the_verdict_once_with_the_stack_and_then_its_end(stuck, plain, tmp_path):
    job = stuck(plain, ["barrier", "slow"], "--stall-timeout", 1)
    wait_until(lambda: re.search(r"\[1\] .*stuck\.py.* in hang", job.log))
    (tmp_path / "barrier").touch()
    wait_until(lambda: "that wait has ended after" in job.log)
    assert len(re.findall(NOT_ENTERED % 'barrier "<b>.*"', job.log)) == 1
    status = await_status(job, r"rank 1 holds the others back: it works \d+ ms in each step, .*")
    assert (status["blocking"], status["slow"]) == ([], [1])
    shares = [each["wait_share"] for each in status["workers"]]
    assert shares[1] < min(shares[0], shares[2])
    assert all(each["step_time"] >= 0.06 for each in status["workers"])
    (tmp_path / "slow").touch()
    assert job.wait() == 0


def test_waits_in_pytorch_name_the_rank_that_is_behind(stuck, pytorch, tmp_path):
    verdicts = {
        "all_reduce": (NOT_ENTERED % "all_reduce 3", [1]),
        "ddp": (NOT_ENTERED % r"all_reduce (?!3\b)\d+", [1]),
        "pipeline": (rf"(.*; )?rank 2 has {WAITED} in recv for rank 1, which has not done .*", [1]),
        "foreign_ddp": (NOT_ENTERED % r"all_reduce \d+", [1]),
    }
    check_each(stuck(pytorch, verdicts, "--stall-timeout", 0.5), tmp_path, verdicts)


def test_a_shutdown_leads_to_the_handler_that_it_waits_for(stuck, plain, tmp_path, transport):
    job = stuck(plain, ["call_at_shutdown"], "--stall-timeout", 0.5)
    job.await_output("ended call_at_shutdown\n", 3)
    assert await_status(job, IN_CALL % "hang")["blocking"] == [1]
    (tmp_path / "call_at_shutdown").touch()
    assert job.wait() == 0, job.log


@pytest.mark.parametrize(
    "scenario",
    [
        "slow_in_foreign_ddp",
        pytest.param("slow_in_foreign_ddp_with_buffers", marks=pytest.mark.slow),
    ],
)
def test_a_straggler_is_seen_in_a_group_that_pytorch_has_started(
    stuck, pytorch, tmp_path, scenario
):
    job = stuck(pytorch, [scenario])
    assert await_status(job, "rank 1 holds the others back: .*")["slow"] == [1]
    (tmp_path / scenario).touch()
    assert job.wait() == 0, job.log


def assert_only_rank_1_was_replaced(job):
    assert job.wait() == 0, job.output + job.log
    assert re.findall(r"rank (\d) .*; replacing it", job.log) == ["1"]
    assert 'evicted worker "worker1" (rank 1)' in job.log
    assert re.search(r"\[1\] .*stuck\.py.* in hang", job.log)
    assert len(re.findall("caught ", job.output)) == 2
    assert "Timeout" not in job.output


@pytest.mark.parametrize(
    ("scenario", "flags"),
    [
        ("barrier_times_out", ("--stall-timeout", 600)),
        ("call_times_out", ("--stall-timeout", 600)),
        ("get_times_out", ("--stall-timeout", 1)),
        ("barrier_has_no_timeout", ("--stall-timeout", 1, "--evict-stalled")),
    ],
)
def test_the_culprit_is_evicted_and_the_wait_fails_as_a_loss(
    stuck, plain, scenario, flags, tmp_path, monkeypatch
):
    monkeypatch.setenv("RANKWIRE_AUDIT_LOG", str(tmp_path / "audit"))
    job = stuck(plain, [scenario], "--elastic", *flags)
    assert_only_rank_1_was_replaced(job)
    assert len(re.findall("caught WorkerLost .*evicted because the job was stuck", job.output)) == 2
    events = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert [each["worker"] for each in events if each["event"] == "evicted"] == ["worker1"]


def test_gloos_timeout_evicts_the_culprit_too(stuck, pytorch):
    job = stuck(pytorch, ["all_reduce_times_out"], "--elastic", "--stall-timeout", 600)
    assert_only_rank_1_was_replaced(job)
    assert "Timed out" not in job.output


def test_without_a_stall_timeout_a_wait_times_out_and_evicts_nobody(stuck, plain):
    job = stuck(plain, ["barrier_times_out_and_nobody_regroups"], "--elastic")
    job.await_output("caught Timeout ", 2)
    assert "evicted" not in job.log
