"""Large payloads between workers on one host: where they lie, and for how long."""

import random
import signal
from pathlib import Path

import pytest
from support.command import process_state, wait_until
from support.regions import (
    KIB,
    MIB,
    addresses,
    in_place,
    leave,
    mappings,
    regions,
    segments,
    send_payloads,
)

SLOTS = 256
RINGS = 2 * MIB  # above all that a segment uses besides its shelves


def fill_arena(sender):
    return send_payloads(sender, 0, "keep", 65 * KIB, range(SLOTS))


def await_stop(worker):
    wait_until(lambda: process_state(worker.process.pid) == "T")


def freeze(worker):
    worker.signal(signal.SIGSTOP)
    await_stop(worker)


def test_requests_and_replies_arrive_in_place_and_are_writable(job):
    server, caller = job()
    assert in_place(server, send_payloads(caller, 0, "keep", MIB, [1])) == [True]
    caller.do(f"send_payloads 0 echo {MIB} 2 1")
    assert in_place(caller, addresses(caller.do("held"), [2])) == [True]
    server.do("rewrite 3")
    caller.do("rewrite 4")
    addresses(server.do("held"), [3])
    addresses(caller.do("held"), [4])
    leave(server, caller)


def test_a_payload_that_is_too_large_to_map_in_the_sender_arrives_in_place(job):
    server, caller = job()
    assert in_place(server, send_payloads(caller, 0, "check", 100 * MIB, [1])) == [True]
    status = Path(f"/proc/{caller.process.pid}/status").read_text()
    assert int(status.partition("RssShmem:")[2].split()[0]) * KIB < RINGS
    leave(server, caller)


def test_memory_is_reused(job):
    server, caller = job()
    found = send_payloads(caller, 0, "check", 128 * KIB, range(SLOTS))
    assert all(in_place(server, found))
    assert len(set(found)) < SLOTS / 4
    leave(server, caller)


@pytest.mark.slow
def test_memory_goes_back_when_idle_unless_it_is_held(job):
    server, caller = job()
    send_payloads(caller, 0, "keep", MIB, [1])
    assert in_place(server, send_payloads(caller, 0, "check", 4 * MIB, [2])) == [True]
    wait_until(lambda: segments(server)[0] < MIB + RINGS)
    addresses(server.do("held"), [1])
    assert in_place(server, send_payloads(caller, 0, "check", 4 * MIB, [2])) == [True]
    leave(server, caller)


def test_payloads_that_nobody_wants_give_their_slots_back(job):
    server, caller = job()
    for _ in range(SLOTS + 1):
        assert caller.ask(f"send_payloads 0 nothing {65 * KIB} 1 1").startswith("NOT_FOUND")
    assert in_place(server, send_payloads(caller, 0, "check", MIB, [1])) == [True]
    leave(server, caller)


def test_past_a_full_arena_payloads_take_the_fifo_until_it_has_room_again(job):
    server, caller = job()
    assert all(in_place(server, fill_arena(caller)))
    caller.do("traffic 0")
    assert not any(
        in_place(server, send_payloads(caller, 0, "keep", 3 * MIB, range(SLOTS, SLOTS + 3)))
    )
    caller.do("quiet")
    addresses(server.do("held"), range(SLOTS + 3))
    server.do("drop")
    assert in_place(server, send_payloads(caller, 0, "check", 3 * MIB, [1])) == [True]
    leave(server, caller)


@pytest.mark.slow
def test_a_payload_that_is_too_large_for_the_arena_takes_the_fifo_and_small_calls_pass_it(job):
    server, caller = job()
    freeze(server)
    caller.do(f"aside send_payloads 0 keep {2049 * MIB} 1 1")
    wait_until(lambda: segments(caller)[0] >= 512 * KIB)
    caller.do("begin 0 checked")
    server.signal(signal.SIGCONT)
    assert caller.do("result") == "0"
    assert in_place(server, addresses(caller.do("outcome"), [1])) == [False]
    leave(server, caller)


def test_a_payload_outlives_its_sender_and_the_agent_and_then_nothing_is_left(job):
    server, caller = job()
    files = set(Path("/dev/shm").iterdir())
    send_payloads(caller, 0, "keep", MIB, [1])
    send_payloads(caller, 0, "check", 16 * MIB, [2])
    caller.kill()
    wait_until(lambda: segments(server)[0] < MIB + RINGS)
    server.do("destroy")
    assert in_place(server, addresses(server.do("held"), [1])) == [True]
    server.do("rewrite 3")
    addresses(server.do("held"), [3])
    server.do("drop")
    assert not regions(server.process.pid)
    assert not mappings(server.process.pid)
    assert not [path for path in set(Path("/dev/shm").iterdir()) - files if "rankwire" in path.name]
    leave(server)


def test_a_payload_outlives_a_sender_that_closes_its_connection(job):
    server, caller = job()
    send_payloads(caller, 0, "keep", MIB, [1, 2])
    leave(caller)
    addresses(server.do("held"), [1, 2])
    leave(server)


@pytest.mark.slow
def test_one_payload_of_a_killed_peer_pins_nothing_else(job):
    server, caller = job()
    caller.do(f"send_payloads 0 echo {MIB} 1 1")
    send_payloads(caller, 0, "keep", 8 * MIB, [2])
    server.kill()
    wait_until(lambda: segments(caller)[0] < MIB + RINGS)
    addresses(caller.do("held"), [1])
    leave(caller)


def test_a_held_payload_behaves_in_a_fork_as_other_memory_does(job):
    server, caller = job()
    send_payloads(caller, 0, "keep", MIB, [1])
    child = int(server.do("fork"))
    server.do("rewrite 2")
    addresses(server.do("child 3"), [1])
    addresses(server.do("held"), [2])
    assert not regions(child)
    assert [(len(span) < 2 * MIB, mode) for span, mode in mappings(child)] == [(True, "rw-p")]
    server.do("child 0")
    leave(server, caller)


def test_a_child_sees_neither_later_payloads_nor_the_end_of_the_connection(job):
    server, caller = job()
    send_payloads(caller, 0, "keep", MIB, [1])
    server.do("fork")
    server.do("drop")
    send_payloads(caller, 0, "keep", MIB, range(2, 6))
    addresses(server.do("held"), range(2, 6))
    leave(caller)
    server.do("destroy")
    server.do("drop")
    addresses(server.do("child 9"), [1])
    server.do("child 0")
    leave(server)


def test_a_payload_that_was_held_in_a_fork_goes_back_once_both_have_done_with_it(job):
    server, caller = job()
    fill_arena(caller)
    server.do("fork")
    server.do("drop")
    server.do("child 0")

    def arrives_in_place():
        server.do("drop")
        return in_place(server, send_payloads(caller, 0, "keep", 65 * KIB, [7])) == [True]

    wait_until(arrives_in_place)
    addresses(server.do("held"), [7])
    leave(server, caller)


@pytest.mark.parametrize("way", ["arena", "fifo"])
@pytest.mark.parametrize("end", ["killed", pytest.param("resumed", marks=pytest.mark.slow)])
def test_a_sender_that_stops_in_mid_copy_corrupts_nothing_and_holds_up_nobody(job, way, end):
    size = 4 * MIB
    server, other, *senders = job(4)
    offsets = random.Random(f"{way} {end}").sample(range(size), len(senders))
    whole = 0
    for sender, offset in zip(senders, offsets, strict=True):
        send_payloads(sender, 0, "keep", MIB, [1])
        whole += 1 + (len(fill_arena(sender)) if way == "fifo" else 0)
        sender.do(f"trap {offset}")
        sender.tell(f"send_payloads 0 check {size} 2 1")
        await_stop(sender)
        assert in_place(server, send_payloads(other, 0, "check", MIB, [3])) == [True]
        assert server.do("call 1 echo ping") == "ping"
        whole += 1
        if end == "resumed":
            sender.signal(signal.SIGCONT)
            assert in_place(server, addresses(sender.result(), [2])) == [way == "arena"]
            whole += 1
        else:
            sender.kill()
        server.do("drop 1")
    assert server.do("totals") == f"{whole} whole, 0 broken"
    addresses(server.do("held"), [1])
    if end == "killed":
        # The connections to and from `other` remain, and the payload that is held.
        wait_until(lambda: len(segments(server)) == 3)
    leave(server, other, *(senders if end == "resumed" else []))


@pytest.mark.slow
def test_one_payload_does_not_pin_what_its_sender_was_copying_when_it_was_killed(job):
    server, caller = job()
    send_payloads(caller, 0, "keep", MIB, [1])
    caller.do(f"trap {7 * MIB}")
    caller.tell(f"send_payloads 0 check {8 * MIB} 2 1")
    await_stop(caller)
    caller.kill()
    wait_until(lambda: segments(server)[0] < MIB + RINGS)
    addresses(server.do("held"), [1])
    leave(server)


@pytest.mark.slow
def test_a_frozen_caller_makes_its_server_hold_only_so_many_replies(job):
    server, other, caller = job(3)
    freeze(server)
    caller.do("pile 0 300")
    freeze(caller)
    server.signal(signal.SIGCONT)
    # 128 MiB on the arena and as much for the FIFO, and then one for each of 16 threads.
    wait_until(lambda: int(other.do("call 0 replied")) >= 64)
    assert in_place(server, send_payloads(other, 0, "check", MIB, [1])) == [True]
    assert int(other.do("call 0 replied")) < 128
    assert max(segments(server)) < 256 * MIB
    caller.signal(signal.SIGCONT)
    wait_until(lambda: other.do("call 0 replied") == "300")
    leave(server, other, caller)
