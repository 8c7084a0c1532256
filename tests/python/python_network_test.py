"""Calls that outlast a broken connection, and large payloads on bulk connections."""

import os
import socket
from pathlib import Path

import pytest
from support.certificates import root


@pytest.fixture
def bulk_address(reserve_address):
    return reserve_address()


@pytest.fixture(autouse=True)
def tapped(package_on_path, monkeypatch, reserve_address, bulk_address):
    """What programs/tapped.py needs. The fixture `transport` comes later, and wins."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("CALLEE_LISTEN", reserve_address())
    monkeypatch.setenv("CALLEE_BULK", bulk_address)
    monkeypatch.setenv("RANKWIRE_TRANSPORT", "grpc")


def test_calls_outlast_broken_connections_and_run_once(run, transport):
    run("resumption.breaks", 2)


def test_a_redial_that_gets_no_answer_is_replaced(run):
    run("resumption.unanswered_redial", 2)


@pytest.mark.slow
def test_a_stream_that_a_proxy_swallows_is_replaced(run):
    run("resumption.silent_stream", 2)


def test_each_of_several_connections_resumes(run):
    run("resumption.several_connections", 2)


def test_shutdown_waits_for_a_call_whose_connection_has_just_broken(run):
    run("resumption.shutdown_with_a_call_in_the_gap", 2)


def test_a_worker_that_is_killed_during_a_break_is_named_at_once(run, transport):
    run("resumption.killed_during_the_break", 3, killed=[1, 2])


@pytest.mark.slow
def test_a_call_fails_and_is_not_repeated_when_the_break_lasts(run, transport):
    run("resumption.expiry", 2)


@pytest.mark.slow
def test_a_session_that_the_callee_has_ended_is_not_run_again(run):
    run("resumption.expiry_at_the_callee", 2)


def test_large_payloads_go_on_bulk_connections_under_the_same_rules(run):
    run("bulk.by_default", 2)


def test_an_insecure_job_has_bulk_connections_without_encryption(run):
    run("bulk.insecure", 2)


def test_shared_memory_needs_no_bulk_connection(run):
    run("bulk.in_shared_memory", 2, RANKWIRE_TRANSPORT="auto")


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_the_bulk_port_follows_the_local_rank_and_nothing_outlives_the_job(run, bulk_address, host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError as error:
            pytest.skip(f"this host has no IPv6 loopback: {error}")
    first_port = int(bulk_address.split(":")[1]) - 3
    run("bulk.lives", 1, host, RANKWIRE_BULK_PORT=str(first_port))


def test_a_bulk_port_out_of_range_is_refused(run):
    run("bulk.bad_ports", 1)


def test_calls_succeed_while_the_bulk_port_is_of_no_use_and_return_to_it(run, tmp_path):
    certs = root(tmp_path).issue().mount(tmp_path / "certs")
    run("bulk.obstacles", 2, RANKWIRE_CERTS=str(certs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        "a_request_stalls",
        "a_reply_stalls",
        "one_connection_stalls_beside_others_that_work",
        "calls_give_up_sooner_than_a_stall_is_noticed",
    ],
)
def test_the_stream_takes_over_from_stalled_bulk_connections(run, check):
    run("bulk.stall", 2, check)


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_loss_fails_bulk_transfers(run, how):
    run("bulk.loss", 2, how, killed=[1])
