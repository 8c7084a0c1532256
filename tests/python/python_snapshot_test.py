"""Snapshots when workers die, freeze or crawl, and under limits. The test drives each worker.

programs/snapshot_checks.py has the checks for a healthy job.
"""

import contextlib
import itertools
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest
from support.command import binary, process_state, wait_until
from support.network import Network, ask_all, require_namespaces

WORKER = (sys.executable, Path(__file__).with_name("programs") / "snapshot_worker.py")
MIB = 1 << 20
# So that a frozen worker stays a member, and only the fetchers' own watch gets them past it.
PATIENT = {"heartbeat_timeout": 3600}


@pytest.fixture
def network(tmp_path):
    made = Network(tmp_path)
    yield made
    made.close()


def form(workers, master, metrics=None, **settings):
    """Only rank 0 serves `metrics`."""
    for rank, each in enumerate(workers):
        options = {"rank": rank, "world_size": len(workers), "master": master, **settings}
        each.tell(f"rankwire.init(**{options}, metrics={None if rank else metrics!r})")
    assert [each.read() for each in workers] == ["None"] * len(workers)
    assert ask_all(workers, "connect()") == ["None"] * len(workers)
    return workers


@pytest.fixture
def master(reserve_address):
    return reserve_address()


@pytest.fixture
def job(network, master):
    """Forms a job on this host. Rank 0 has the coordinator."""
    return lambda count, **settings: form(
        [network.start(WORKER) for _ in range(count)], master, **settings
    )


@pytest.fixture
def spread(network):
    """Forms a job with a worker on each of these hosts, and returns the hosts and the workers."""
    require_namespaces()

    def form_on(*places, **settings):
        hosts = network.hosts(max(places) + 1)
        workers = [hosts[place].start(*WORKER) for place in places]
        return hosts, form(workers, f"{hosts[places[0]].address}:29500", **settings)

    return form_on


def send_signal(worker, number):
    worker.popen.send_signal(number)
    if number in (signal.SIGSTOP, signal.SIGKILL):
        os.waitid(os.P_PID, worker.popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def kill(worker, rank, witness):
    send_signal(worker, signal.SIGKILL)
    wait_until(lambda: witness.ask(f"rankwire.worker({rank}).state == 'LOST'") == "True")


def await_bytes(host, count):
    """Returns once a host's link has brought so many more."""
    before = host.received()
    wait_until(lambda: host.received() > before + count)


def sent_bytes(worker, metrics):
    return int(worker.ask(f"sent_bytes({metrics!r})"))


def await_no_memory(workers):
    wait_until(lambda: set(ask_all(workers, "snapshot_bytes()")) == {"0"})


def test_a_version_outlives_its_publisher_and_reaches_a_replacement(
    job, network, master, transport
):
    first, publisher, holder = job(3)
    assert publisher.ask("publish(0, 3)") == holder.ask("fetch(0, 3)") == "1"
    kill(publisher, 1, first)
    assert first.ask("fetch(0, 3)") == "1"

    replacement = network.start(WORKER)
    replacement.tell(f"rankwire.init(rank=1, world_size=3, master={master!r}, join_running=True)")
    assert ask_all([first, holder], "rankwire.regroup(min_workers=3) and None") == ["None"] * 2
    assert replacement.read() == "None"
    assert replacement.ask("fetch(0, 3)") == "1"
    assert replacement.ask("publish(0, 3, [1])") == "2"
    assert ask_all([first, holder], "fetch(0, 3, [1])") == ["2"] * 2

    workers = [first, replacement, holder]
    assert ask_all(workers, "rankwire.shutdown()") == ["None"] * 3
    assert ask_all(workers, "weights.same(kept['value'], expected(0, 3, [1]))")[::2] == ["True"] * 2
    assert replacement.ask("weights.same(kept.pop('value'), expected(0, 3))") == "True"
    wait_until(lambda: replacement.ask("len(weights.memory_files()) <= 1") == "True")
    assert [each.finish() for each in workers] == [0] * 3


def test_with_no_holder_a_fetch_says_so_and_a_wait_ends_early(job):
    fetcher, publisher = job(2, heartbeat_timeout=1.5)
    assert publisher.ask("publish(0, 2)") == "1"
    fetcher.tell("fetch(0, 2, newer_than=1, timeout=3600)")
    send_signal(publisher, signal.SIGKILL)
    assert re.match(r"\w+ \[1\] .*nobody is left to publish a newer version", fetcher.read())
    answer = fetcher.ask("fetch(0, 2, into=zeros(2))")
    assert re.match(r'WorkerLost \[1\] .*no live worker holds version 1.*"worker1" is lost', answer)
    assert fetcher.ask("any(each.any() for each in kept['into'].values())") == "False"
    assert fetcher.ask("publish(1, 2)") == fetcher.ask("fetch(1, 2, into=kept['into'])") == "2"


def test_only_what_has_changed_is_sent_and_neighbours_send_nothing(job, reserve_address, transport):
    metrics = reserve_address()
    publisher, fetcher = job(2, metrics=metrics)
    sent = [sent_bytes(publisher, metrics)]
    for version, changed in enumerate([[], [3], [3], [3, 0, 7], [0, 7]], 1):
        assert publisher.ask(f"publish(0, 8, {changed})") == str(version)
        assert fetcher.ask(f"fetch(0, 8, {changed})") == str(version)
        sent.append(sent_bytes(publisher, metrics))
    layers = [round((after - before) / MIB, 1) for before, after in itertools.pairwise(sent)]
    assert layers == ([8, 1, 0, 2, 1] if os.environ["RANKWIRE_TRANSPORT"] == "grpc" else [0] * 5)


@pytest.mark.parametrize("path", ["auto", pytest.param("grpc", marks=pytest.mark.slow)])
def test_a_frozen_holder_is_passed_over_and_a_frozen_source_can_be_interrupted(job, path):
    fetcher, publisher, holder = job(3, transport=path, **PATIENT)
    assert publisher.ask("publish(0, 3)") == holder.ask("fetch(0, 3)") == "1"
    send_signal(holder, signal.SIGSTOP)
    assert fetcher.ask("fetch(0, 3)") == "1"
    for seed in range(1, 5):
        assert publisher.ask(f"publish({seed}, 3)") == str(seed + 1)
    send_signal(holder, signal.SIGCONT)
    assert holder.ask("weights.same(kept['value'], expected(0, 3))") == "True"

    send_signal(publisher, signal.SIGSTOP)
    assert re.match(
        r'Timeout \[1\] .*yet to come from worker "worker1"', holder.ask("fetch(4, 3, timeout=0)")
    )
    for options in ("newer_than=5", ""):
        assert fetcher.ask(f"print('begun') or fetch(4, 3, {options})") == "begun"
        wait_until(lambda: process_state(fetcher.popen.pid) == "S")
        send_signal(fetcher, signal.SIGINT)
        assert fetcher.read().startswith("KeyboardInterrupt")
    send_signal(publisher, signal.SIGCONT)
    assert ask_all([fetcher, holder], "fetch(4, 3)") == ["5"] * 2


def test_before_init_and_without_pickles(network, master):
    workers = plain, pickler = [network.start(WORKER) for _ in range(2)]
    for use in ("publish('a', 1)", "fetch('a')", "unpublish('a')"):
        assert "call rankwire.init() first" in plain.ask(f"rankwire.{use}")
    for rank, each in enumerate(workers):
        each.tell(f"rankwire.init(None, {rank}, 2, master={master!r}, allow_pickle={rank == 1})")
    assert [each.read() for each in workers] == ["None"] * 2
    assert re.match("SerializationError .*must suit JSON", plain.ask("publish(0, 1)"))
    assert plain.ask("rankwire.publish('policy', {'rate': [0.5]})") == "1"
    assert ask_all(workers, "rankwire.fetch('policy')") == ["(1, {'rate': [0.5]})"] * 2
    assert pickler.ask("publish(0, 1)") == "2"
    assert re.match("PermissionDenied .*allow_pickle=False", plain.ask("fetch(0, 1)"))


def limit(worker, what, value):
    line = f"(r := __import__('resource')).setrlimit(r.{what}, ({value}, r.RLIM_INFINITY))"
    assert worker.ask(line) == "None"


def test_a_low_limit_on_files_is_named_and_fails_a_collective_for_all(job):
    workers = other, limited = job(2)
    assert other.ask("publish(0, 3)") == "1"
    limit(limited, "RLIMIT_FSIZE", MIB)
    for use in ("publish(0, 3)", "fetch(0, 3)"):
        assert "`ulimit -f` is too low" in limited.ask(use)
    assert other.ask("rankwire.unpublish('policy')") == "None"
    for root in (0, 1):  # It fails to fetch, and then to publish.
        for answer in ask_all(workers, f"broadcast(0, 3, {root})"):
            assert re.match("Error .*`ulimit -f` is too low", answer)
        assert ask_all(workers, "rankwire.all_gather(7)") == ["[7, 7]"] * 2
    await_no_memory(workers)
    limit(limited, "RLIMIT_FSIZE", -1)
    assert ask_all(workers, "all_gather(3)") == ["[True, True]"] * 2


@pytest.mark.slow
def test_versions_come_and_go_under_a_limit_on_addresses(
    job, transport, ordinary_allocator, monkeypatch
):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # Each takes 64 MiB of addresses.
    workers = fetcher, publisher = job(2)
    for seed in range(30):
        assert (
            publisher.ask(f"publish({seed}, 8)")
            == fetcher.ask(f"fetch({seed}, 8)")
            == f"{seed + 1}"
        )
        assert fetcher.ask(f"kept.update(v{seed}=kept['value']['layer0'])") == "None"
        for each in workers if seed == 2 else ():
            pages = int(Path(f"/proc/{each.popen.pid}/statm").read_text().split()[0])
            limit(each, "RLIMIT_AS", pages * 4096 + 160 * MIB)


@pytest.mark.parametrize("layers", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_collectives_exceed_max_value_and_the_root_may_leave_at_once(job, transport, layers):
    workers = job(3, **({"max_value": 4096} if layers < 64 else {}))
    assert ask_all(workers, f"all_gather({layers})") == ["[True, True, True]"] * 3
    assert ask_all(workers, "len(rankwire.broadcast(bytes(5000), 2))") == ["5000"] * 3
    await_no_memory(workers)
    workers[1].tell(f"[broadcast(0, {layers}, 1), rankwire.leave(), __import__('os')._exit(0)]")
    assert ask_all(workers[::2], f"broadcast(0, {layers}, 1)") == ["True"] * 2
    assert workers[1].finish() == 0
    await_no_memory(workers[::2])


@contextlib.contextmanager
def terminal():
    """Gives its path, and a function that returns all that it has shown."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def read():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 65536))
        return shown.decode()

    try:
        yield os.ttyname(theirs), read
    finally:
        os.close(ours)
        os.close(theirs)


# The rest shape a link, which holds a transfer at its middle for as long as the test likes.
CRAWL = "8mbit"
LAYERS = 24
FETCH = f"fetch(0, {LAYERS})"


@pytest.mark.parametrize(
    ("place", "fault"),
    [
        pytest.param(2, signal.SIGKILL, id="a relay is killed"),
        pytest.param(2, signal.SIGSTOP, id="a relay freezes", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGKILL, id="a neighbour is killed", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGSTOP, id="a neighbour freezes", marks=pytest.mark.slow),
    ],
)
def test_a_fetch_goes_on_with_what_it_has_when_its_source_fails(spread, place, fault):
    hosts, (publisher, source, fetcher) = spread(0, 1, place, **PATIENT)
    assert publisher.ask("publish(0, 48)") == "1"
    hosts[0].limit("100mbit")
    source.tell("fetch(0, 48)")
    await_bytes(hosts[1], MIB)
    fetcher.tell("fetch(0, 48)")
    await_bytes(hosts[place], 16 * MIB)
    send_signal(source, fault)
    assert not fetcher.unread()
    hosts[0].lift_limit()
    assert fetcher.read() == "1"
    # What a frozen neighbour had asked for still reaches its host, but less than had come.
    assert hosts[place].received() < (48 + 16) * MIB
    if fault == signal.SIGSTOP:
        assert publisher.ask("publish(1, 2)") == fetcher.ask("fetch(1, 2)") == "2"
        send_signal(source, signal.SIGCONT)
        assert source.read() == "1"


def test_a_host_receives_each_byte_once_and_a_timed_out_fetch_resumes(spread):
    metrics = "127.0.0.1:9400"  # Of the publisher's own namespace.
    hosts, (publisher, *fetchers) = spread(0, 1, 1, metrics=metrics)
    assert publisher.ask(f"publish(0, {LAYERS})") == "1"
    assert ask_all(fetchers, FETCH) == ["1"] * 2
    assert LAYERS * MIB < hosts[1].received() < 1.1 * LAYERS * MIB

    assert publisher.ask(f"publish(1, {LAYERS})") == "2"
    missing = LAYERS * MIB
    while missing > (LAYERS - 3) * MIB:
        hosts[0].limit("40mbit")
        answer = fetchers[0].ask(f"fetch(1, {LAYERS}, timeout=0)")
        missing = int(re.match(r"Timeout \[0\] .* (\d+) of \d+ bytes of version 2", answer)[1])
        hosts[0].lift_limit()
        # Or the replies that the fetch has given up would fill the link during the next.
        assert fetchers[0].ask(f"len(rankwire.rpc_sync(0, bytes, [{8 * MIB}]))") == str(8 * MIB)
    before = sent_bytes(publisher, metrics)
    assert fetchers[0].ask(f"fetch(1, {LAYERS})") == "2"
    assert missing <= sent_bytes(publisher, metrics) - before < missing + MIB


def test_a_timed_out_fetch_resumes_in_the_copy_that_a_neighbour_began(spread):
    metrics = "127.0.0.1:9400"
    hosts, (publisher, *fetchers) = spread(0, 1, 1, metrics=metrics)
    assert publisher.ask(f"publish(0, {LAYERS})") == "1"
    hosts[0].limit("40mbit")
    fetchers[0].tell(FETCH)
    await_bytes(hosts[1], 5 * MIB)
    hosts[0].limit(CRAWL)
    answer = fetchers[1].ask(f"fetch(0, {LAYERS}, timeout=0)")
    send_signal(fetchers[0], signal.SIGINT)
    assert fetchers[0].read().startswith("KeyboardInterrupt")
    missing = int(re.match(r"Timeout .* (\d+) of \d+ bytes of version 1", answer)[1])
    assert missing < (LAYERS - 1) * MIB
    hosts[0].lift_limit()
    assert ask_all(fetchers, f"len(rankwire.rpc_sync(0, bytes, [{8 * MIB}]))") == [str(8 * MIB)] * 2
    before = sent_bytes(publisher, metrics)
    assert fetchers[1].ask(FETCH) == fetchers[0].ask(FETCH) == "1"
    assert sent_bytes(publisher, metrics) - before < missing + MIB


@pytest.mark.slow
def test_a_crawling_relay_is_bypassed(spread):
    hosts, (publisher, relay, *fetchers) = spread(0, 1, 2, 3)
    assert publisher.ask(f"publish(0, {LAYERS})") == "1"
    hosts[1].limit_incoming("2mbit")
    relay.tell(FETCH)
    await_bytes(hosts[1], MIB // 2)
    assert ask_all(fetchers, FETCH) == ["1"] * 2
    assert not relay.unread()
    hosts[1].limit_incoming("10gbit")
    assert relay.read() == "1"


def test_a_fetch_goes_on_through_a_regroup_and_fails_with_its_last_holder(spread):
    hosts, workers = spread(0, 1, 0)
    first, publisher, _ = workers
    assert publisher.ask(f"publish(0, {LAYERS})") == "1"
    hosts[1].limit(CRAWL)
    assert first.ask(f"kept.update(call=in_thread(lambda: {FETCH}))") == "None"
    await_bytes(hosts[0], MIB)
    assert ask_all(workers, "rankwire.regroup() and None") == ["None"] * 3
    assert first.ask("kept['call'].done()") == "False"
    hosts[1].lift_limit()
    assert first.ask("kept['call'].result()") == "1"

    assert publisher.ask(f"publish(1, {LAYERS})") == "2"
    hosts[1].limit(CRAWL)
    first.tell(f"fetch(1, {LAYERS}, into=zeros({LAYERS}))")
    await_bytes(hosts[0], MIB)
    send_signal(publisher, signal.SIGKILL)
    assert re.match(r"WorkerLost \[1\] .*no live worker holds version 2", first.read())
    assert first.ask("any(each.any() for each in kept['into'].values())") == "False"


@pytest.mark.parametrize(
    "fault",
    [
        "a member times out",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("a member is interrupted", "a member is killed", "the root is killed")
        ),
    ],
)
def test_a_broadcast_that_fails_in_its_transfer_fails_for_all_and_the_next_is_right(spread, fault):
    hosts, workers = spread(0, 1, 2)
    hosts[1].limit(CRAWL)
    for rank, each in enumerate(workers):
        timeout = 2 if (rank, fault) == (2, "a member times out") else None
        each.tell(f"broadcast(0, {LAYERS}, 1, timeout={timeout})")
    await_bytes(hosts[0], MIB // 2)
    expected = ["Timeout"] * 3
    if "killed" in fault:
        rank = 1 if "root" in fault else 2
        send_signal(workers.pop(rank), signal.SIGKILL)
        expected = [f"WorkerLost [{rank}]"] * 2
    elif "interrupted" in fault:
        send_signal(workers[2], signal.SIGINT)
        expected[2] = "KeyboardInterrupt"
    if "killed" not in fault:
        # The others hear of it once their own transfers have ended.
        wait_until(workers[2].unread)
        hosts[1].limit("10gbit")
    for each, start in zip(workers, expected, strict=True):
        assert (answer := each.read()).startswith(start), answer
    hosts[1].lift_limit()
    if "killed" in fault:
        assert hosts[0].received() < LAYERS * MIB / 2
        assert ask_all(workers, "rankwire.regroup() and None") == ["None"] * 2
    assert ask_all(workers, "broadcast(1, 3, 0)") == ["True"] * len(workers)
    await_no_memory(workers)


@pytest.mark.parametrize(
    ("command", "shows"),
    [
        pytest.param('exec "$@" 2>"$0"', True, id="a terminal", marks=pytest.mark.slow),
        pytest.param('exec "$@"', False, id="a file", marks=pytest.mark.slow),
        pytest.param('exec $RUN "$@" 2>"$0"', True, id="run on a terminal"),
        pytest.param('exec $RUN "$@"', False, id="run to a file", marks=pytest.mark.slow),
        pytest.param(
            """exec $RUN sh -c 'exec "$@" 2>&3' sh "$@" 3>&2 2>"$0" """,
            False,
            id="run on a terminal, the worker to a file",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_long_fetch_shows_its_progress_only_on_a_terminal(network, command, shows):
    require_namespaces()
    hosts = network.hosts(2)
    master = f"{hosts[0].address}:29500"
    hosts[0].limit("12mbit")
    workers = []
    with terminal() as (path, shown):
        for rank, script in enumerate([command.replace('2>"$0"', ""), command]):
            run = (
                f"{binary('cli/rankwire')} run -n 1 --nnodes 2 --master {master} --node-rank {rank}"
            )
            place = [f"RUN={run} --", f"RANKWIRE_MASTER={master}", f"RANKWIRE_RANK={rank}"]
            step = "fetch(0, 3)" if rank else "publish(0, 3)"
            steps = ["rankwire.init()", step, "rankwire.shutdown()"]
            shell = ["env", *place, "RANKWIRE_WORLD_SIZE=2", "sh", "-c", script, path]
            workers.append(hosts[rank].start(*shell, *WORKER, *steps))
        for each in workers:
            assert each.finish() == 0
            assert re.search(r"(?m)^(\[\d\] )?1$", each.output), each.output
        assert "fetching" not in workers[1].log
        line = r'rankwire: fetching "policy", version 1: %s%% of 3.1 MB, [\d.]+ MB/s\033\[K'
        if shows:
            wait_until(lambda: re.search(line % "100" + r"\r\n", shown()))
            assert re.search(line % r"\d\d?" + r"\r(?!\n)", shown())
        else:
            assert "fetching" not in shown()
