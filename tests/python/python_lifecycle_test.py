"""Jobs that start, change and end, and the interpreter's signals, exits and forks."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import process_state, wait_until


def test_use_before_init_after_shutdown_and_a_second_init_are_clear_errors(run):
    run("lifecycle.misuse", 1)


def test_bad_settings_raise_and_init_can_be_tried_again(run):
    run("lifecycle.bad_settings", 1)


def test_the_variable_does_not_turn_tls_off_against_the_argument(run):
    run("lifecycle.insisting_on_tls", 1, RANKWIRE_INSECURE=" 1\r")


def test_a_job_starts_from_a_table(run, reserve_address):
    run("lifecycle.from_table", 2, reserve_address(), reserve_address(), RANKWIRE_MASTER="")


def test_a_table_may_have_stray_spaces_blank_lines_and_a_byte_order_mark(run, reserve_address):
    run("lifecycle.from_untidy_table", 2, reserve_address(), reserve_address(), RANKWIRE_MASTER="")


def test_each_public_name_is_exported_and_has_a_docstring(run):
    run("lifecycle.public_names", 1)


def test_importing_the_bare_sources_says_how_to_build_them(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "python"))
    command = [sys.executable, "-B", "-c", "import rankwire"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "has only Rankwire's sources: run `pip install .`" in done.stderr


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "python"))
    command = [sys.executable, "-B", "-c", "import sys; sys.abiflags = 't'; import rankwire"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "ImportError: Rankwire needs a CPython with the GIL" in done.stderr


def test_a_function_of_the_main_script_keeps_its_globals_beside_a_lambda(run):
    run("lifecycle.main_script", 2)


def test_thread_locals_outlast_a_call_and_are_freed_safely(run):
    run("lifecycle.thread_locals", 1)


def test_a_worker_in_shutdown_serves_until_all_have_arrived(run):
    run("lifecycle.early_shutdown", 2)


def test_a_counter_that_stops_means_stalled_until_it_moves(run):
    run("lifecycle.stall", 2)


def test_survivors_of_a_kill_are_told_and_regroup(run):
    run("lifecycle.kill_and_regroup", 3, killed=[1])


def test_a_worker_that_leaves_is_completed_and_the_rest_go_on(run):
    run("lifecycle.leave", 3)


def test_a_worker_that_holds_the_gil_stays_running(run):
    run("lifecycle.hold_gil", 2, RANKWIRE_HEARTBEAT_TIMEOUT="1.5")


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_ctrl_c_ends_every_blocking_call(start):
    waiter, idle = start("interrupts.waits", 2)
    wait_until(lambda: is_listening(waiter.await_line("hosting at")))
    for wait in ["init", "rpc_sync", "future.wait", "barrier", "store.get", "regroup", "shutdown"]:
        waiter.await_line(f"blocking in {wait}")
        wait_until(lambda: process_state(waiter.process.pid) == "S")
        waiter.process.send_signal(signal.SIGINT)
        waiter.await_line(f"interrupted in {wait}")
        if wait == "init":
            idle.process.stdin.write(b"join\n")
            idle.process.stdin.flush()
    assert "scenario complete" in waiter.finish()
    assert "scenario complete" in idle.finish()


@pytest.mark.parametrize("load", ["idle", "busy"])
@pytest.mark.parametrize(("how", "status"), [("return", 0), ("raise", 1)])
def test_an_exit_without_shutdown_is_clean_and_the_peer_hears(start, how, status, load):
    survivor, quitter = start("interrupts.abrupt_exit", 2, how, load)
    output = quitter.finish(status)
    assert ("ValueError: the end" in output) == (how == "raise")
    assert ("exiting without rankwire.shutdown()" in output) == (how == "return")
    assert "scenario complete" in survivor.finish()


def test_a_handler_that_never_returns_does_not_hold_up_the_exit(run):
    run("interrupts.stuck_handler", 1)


def test_a_fork_with_calls_in_flight_harms_nobody(run):
    run("forks.in_flight", 2)


def test_a_killed_worker_is_lost_though_its_forked_child_lives(run):
    run("forks.orphan", 2, killed=[1], RANKWIRE_HEARTBEAT_TIMEOUT="3600")


def test_init_works_again_and_then_in_a_forked_child_with_no_leak(run):
    run("forks.again", 1, RANKWIRE_MASTER="")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_children_form_a_job(run, method):
    run("forks.children", 1, method)


def test_a_result_that_needs_the_agent_can_be_taken_after_the_shutdown(run):
    run("lifecycle.late_reader", 1)


def test_a_caller_that_waits_for_room_lets_other_threads_run(run):
    run("lifecycle.full_queue", 1)
