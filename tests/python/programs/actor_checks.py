"""Actors in a healthy job of three workers, each of which has two handler threads."""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc
import pickle
import random
import threading
import weakref

import numpy
import pytest
from scenario import await_key, wait_until

import rankwire
from rankwire import actor, find_actor, rpc_async, rpc_sync

logs = weakref.WeakSet()


class Log:
    def __init__(self, label=""):
        self.label = label
        self.entries = []
        self.inside = False
        logs.add(self)

    def add(self, entry, ballast=b""):
        assert not self.inside, "two methods ran at once"
        self.inside = True
        if len(self.entries) % 16 == 0:
            rpc_sync(0, int)  # The handler gives up its thread's slot, and the GIL.
        self.entries.append(entry)
        self.inside = False
        return len(self.entries)

    def hold(self, key):
        self.entries.append("begun")
        await_key(key)
        self.entries.append("ended")

    def finish(self, key):
        rankwire.store().set(key, str(len(self.entries)))

    def fail(self):
        raise KeyError("from the method")

    def run(self, function, *args):
        return function(*args)


class Gate:
    def __init__(self):
        self.opened = asyncio.Event()
        self.events = []
        self.threads = {threading.get_ident()}

    async def enter(self, number, ballast=b""):
        self.events.append(("in", number))
        await self.opened.wait()
        self.threads.add(threading.get_ident())
        self.events.append(("out", number))

    def open(self):
        self.threads.add(threading.get_ident())
        self.events.append("open")
        self.opened.set()

    def report(self):
        return self.events, len(self.threads)

    async def await_own(self, own):
        return await own.rpc_async().report()

    def wait_for_own(self, own):
        return own.rpc_async().report().wait()


def labels():
    gc.collect()
    return {each.label for each in logs}


def send_entries(log, caller, count):
    sizes = random.Random(caller).choices(
        [0, 100, 70_000, 300_000, 2 << 20], [60, 20, 8, 4, 1], k=count
    )
    futures = [log.rpc_async().add((caller, n), bytes(size)) for n, size in enumerate(sizes)]
    log.remote().add((caller, count))
    log.rpc_sync().add((caller, count + 1))
    assert all(each.wait() for each in futures)


def test_each_callers_calls_run_in_order_and_one_at_a_time():
    log = actor(1, Log)
    others = [rpc_async(rank, send_entries, (log, rank, 200)) for rank in (1, 2)]
    send_entries(log, 0, 200)
    for each in others:
        each.wait()
    entries = log.to_here().entries
    for caller in range(3):
        assert [n for who, n in entries if who == caller] == list(range(202))


def test_waiting_calls_hold_no_thread_and_the_copy_takes_its_turn():
    log, other = actor(1, Log), actor(1, Log)
    log.rpc_async().hold("copy")
    rankwire.store().wait("copy begun")
    waiting = [log.rpc_async().add(n) for n in range(50)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        copy = threads.submit(log.to_here)
        assert other.rpc_sync().add(0) == 1
        assert rpc_sync(1, pow, (2, 3)) == 8
        assert not copy.done()
        assert not any(each.done() for each in waiting)
        rankwire.store().set("copy", "")
        assert copy.result().entries == ["begun", "ended", *range(50)]


class AsyncLog(Log):
    async def add_later(self, key):
        await rankwire.rpc_async(2, await_key, (key,))
        return self.add(key)

    async def forever(self, key):
        rankwire.store().set(key, "")
        await asyncio.Event().wait()

    def start_task(self, key):
        self.task = asyncio.create_task(self.forever(key))


@pytest.mark.parametrize("kind", [Log, AsyncLog])
def test_a_call_that_is_given_up_before_its_turn_does_not_run(kind):
    log, key = actor(1, kind), f"given up {kind.__name__}"
    log.rpc_async().hold(key)
    rankwire.store().wait(f"{key} begun")
    assert log.rpc_async().add("cancelled").cancel()
    with pytest.raises(rankwire.Timeout, match=r"Actor\.add"):
        log.rpc_sync(timeout=0.05).add("late")
    last = log.rpc_async().add("last")
    rpc_sync(1, int)  # The cancellations have arrived.
    rankwire.store().set(key, "")
    last.wait()
    assert log.to_here().entries == ["begun", "ended", "last"]


class Weights:
    def __init__(self):
        self.array = numpy.zeros(1 << 19)

    def step(self):
        self.array += 1

    def get(self):
        return self.array


def test_a_result_is_the_state_at_its_turn():
    weights = actor(1, Weights)
    calls = weights.rpc_async()
    results = [(calls.get(), calls.step())[0] for _ in range(10)]
    assert [set(numpy.unique(each.wait())) for each in results] == [{n} for n in range(10)]


def test_async_methods_start_in_order_and_overlap_on_one_thread():
    gate = actor(1, Gate)
    entered = [gate.rpc_async().enter(n, bytes(300_000 * (n % 3))) for n in range(20)]
    kept = gate.remote().enter(20)
    gate.rpc_sync().open()
    assert [each.wait() for each in entered] + [kept.to_here()] == [None] * 21
    events, threads = gate.rpc_sync().report()
    assert events[:22] == [*(("in", n) for n in range(21)), "open"]
    assert threads == 1


def plainly_wrapped(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class Wrapped:
    def __init__(self):
        self.opened = asyncio.Event()

    @plainly_wrapped
    async def enter(self):
        await self.opened.wait()
        return threading.get_ident()

    def open(self):
        self.opened.set()
        return threading.get_ident()


def test_a_coroutine_behind_a_decorator_shares_its_thread_with_later_methods():
    wrapped = actor(1, Wrapped)
    entered = wrapped.rpc_async().enter()
    assert wrapped.rpc_sync().open() == entered.wait()


@pytest.mark.parametrize(
    "wait",
    [
        lambda own: own.rpc_sync().add(0),
        lambda own: own.rpc_async().add(0).wait(),
        lambda own: own.rpc_async().add(0).result(),
        lambda own: own.rpc_async().add(0).exception(),
        lambda own: own.remote().add(0).to_here(),
        lambda own: own.remote().add(0).rpc_sync().bit_length(),
        lambda own: own.to_here(),
        lambda own: own.stop(),
    ],
)
def test_a_method_that_waits_for_its_own_actor_gets_an_error(wait):
    log = actor(1, Log)
    with pytest.raises(rankwire.Error, match="waits for a call to its own actor"):
        log.rpc_sync().run(wait, log)
    assert log.rpc_sync().add(1) > 0


def test_a_method_may_call_its_own_actor_without_waiting_or_await_it():
    log, gate = actor(1, Log), actor(1, Gate)
    log.rpc_sync().run(lambda own: own.rpc_async().add("own") and None, log)
    wait_until(lambda: log.to_here().entries == ["own"])
    assert log.rpc_sync().run(lambda own: own.local_value().entries, log) == ["own"]
    assert gate.rpc_sync().await_own(gate) == ([], 1)
    with pytest.raises(rankwire.Error, match="waits for a call to its own actor"):
        gate.rpc_sync().wait_for_own(gate)


def test_errors_are_the_methods_or_the_constructors_own():
    log = actor(1, Log)
    with pytest.raises(KeyError, match="from the method"):
        log.rpc_sync().fail()
    with pytest.raises(AttributeError, match="missing"):
        log.rpc_async().missing().wait()
    assert log.rpc_sync().add(0) == 1
    broken = actor(1, Log, kwargs={"wrong": 1})
    for use in (broken.rpc_sync().fail, broken.to_here, broken.remote().add(0).to_here):
        with pytest.raises(TypeError, match="wrong"):
            use()


async def exit_now():
    raise SystemExit(3)


async def exit_in_a_task():
    await asyncio.create_task(exit_now())


def test_a_task_that_exits_fails_its_method_and_leaves_the_loop_running():
    log = actor(1, AsyncLog)
    with pytest.raises(rankwire.RemoteError, match="SystemExit: 3"):
        log.rpc_sync().run(exit_in_a_task)
    assert log.rpc_sync().add(0) == 1


def test_the_constructor_runs_without_a_call_and_is_not_waited_for():
    made = actor(1, await_key, ("made",))
    rankwire.store().wait("made begun")
    rankwire.store().set("made", "value")
    assert made.to_here() == b"value"


@pytest.mark.parametrize("owner", [0, 1])
def test_an_actor_outlasts_the_calls_through_its_last_reference(owner):
    key = f"outlast {owner}"
    log = actor(owner, Log, (key,))
    log.rpc_async().hold(key)
    log.rpc_async().finish(f"{key} finished")
    del log
    # A reference that is dropped later has been freed by then.
    actor(owner, Log, (f"{key} later",)).to_here().label = ""
    wait_until(lambda: f"{key} later" not in rpc_sync(owner, labels))
    rankwire.store().set(key, "")
    assert rankwire.store().get(f"{key} finished") == b"2"
    wait_until(lambda: key not in rpc_sync(owner, labels))


def count_loops():
    gc.collect()
    return sum(each.name == "rankwire-async" for each in threading.enumerate())


def test_an_event_loop_ends_with_its_actor():
    gates = [actor(2, Gate) for _ in range(5)]
    assert [each.rpc_sync().report() for each in gates] == [([], 1)] * 5
    running = rpc_sync(2, count_loops)
    gates.clear()
    wait_until(lambda: rpc_sync(2, count_loops) <= running - 5)


def add_to_named(name):
    return find_actor(name).rpc_sync().add(rankwire.me().rank)


def test_a_named_actor_is_found_and_lives_until_it_is_stopped():
    finder = rpc_async(2, add_to_named, ("shared log",))
    actor(1, Log, ("named",), name="shared log")
    assert finder.wait() == 1
    with pytest.raises(rankwire.Error, match='"worker0" has made an actor "shared log"') as refusal:
        actor(2, Log, ("refused",), name="shared log")
    assert refusal.value.code == "ALREADY_EXISTS"
    assert "refused" not in rpc_sync(2, labels)
    log = pickle.loads(pickle.dumps(find_actor("shared log")))
    assert (log.owner_name(), log.owner().rank, log.is_owner()) == ("worker1", 1, False)
    last = log.rpc_async().add(0)
    log.stop()
    assert last.wait() == 2
    assert "named" not in rpc_sync(1, labels)
    with pytest.raises(rankwire.Error, match="has been stopped"):
        log.to_here()
    with pytest.raises(rankwire.Timeout, match='no actor is named "shared log"'):
        find_actor("shared log", timeout=0)
    again = actor(2, Log, name="shared log")
    log.stop()
    assert find_actor("shared log").rpc_sync().add(0) == 1
    again.stop()


def test_stop_frees_the_object_and_ends_its_tasks_while_references_remain():
    plain, with_task = actor(1, Log, ("stopped",)), actor(1, AsyncLog, ("stopped",))
    with_task.rpc_sync().start_task("task")
    plain.stop()
    with_task.stop()
    wait_until(lambda: "stopped" not in rpc_sync(1, labels))


def wait_forever(log, key):
    log.rpc_sync().forever(key)


def test_stop_waits_for_this_workers_async_methods_and_cancels_the_others():
    log = actor(1, AsyncLog, name="async stop")
    others = rpc_async(2, wait_forever, (log, "other's"))
    own = log.rpc_async().add_later("own")
    rankwire.store().wait(["other's", "own begun"])
    with concurrent.futures.ThreadPoolExecutor() as threads:
        stopping = threads.submit(log.stop)
        wait_until(lambda: not rankwire.store().check("rankwire/actors/async stop"))
        assert not stopping.done()
        rankwire.store().set("own", "")
        stopping.result()
    assert own.wait() == 1
    with pytest.raises(rankwire.Error, match="has been stopped"):
        others.wait(20)


def test_a_stop_that_times_out_cancels_a_method_that_never_ends():
    log = actor(1, AsyncLog)
    endless = log.remote().forever("endless")
    rankwire.store().wait("endless")

    def is_cancelled():  # On a busy machine, a stop may time out before its turn.
        with contextlib.suppress(rankwire.Timeout):
            log.stop(timeout=0.05)
        with contextlib.suppress(rankwire.Timeout):
            endless.to_here(timeout=0.05)

    with pytest.raises(rankwire.Error, match="has been stopped"):
        wait_until(is_cancelled)


def test_a_stopped_actor_leaves_nothing_in_the_store():
    before = rankwire.store().key_count()
    actor(1, Log, name="restarts", max_restarts=-1).stop()
    assert rankwire.store().key_count() == before


def test_an_actor_of_this_worker_gives_a_copy_or_its_object():
    log = actor(0, Log)
    log.rpc_async().add(1)
    assert isinstance(log, rankwire.RRef)
    assert log.local_value().entries == [1]
    assert log.local_value() is log.local_value() is not log.to_here()
    with pytest.raises(rankwire.Error, match="not here"):
        actor(1, Log).local_value()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"cls": 3}, TypeError, "cls must be a class"),
        ({"cls": asyncio.sleep}, TypeError, "cannot be an async def"),
        ({"args": "text"}, TypeError, r"args=\(value,\)"),
        ({"name": ""}, TypeError, "an actor's name"),
        ({"max_restarts": -2}, ValueError, "max_restarts is -2"),
        ({"max_restarts": "3"}, ValueError, "max_restarts is '3'"),
        ({"to": "nobody"}, rankwire.Error, "nobody"),
        ({"args": (threading.Lock(),)}, rankwire.SerializationError, "cannot pickle"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=message):
        actor(**{"to": 1, "cls": Log, **options})


def test_a_counted_reference_is_not_kept_where_nobody_counts_it():
    log = actor(1, Log)
    with pytest.raises(rankwire.SerializationError, match="only in the arguments or the result"):
        pickle.dumps(log)
    with pytest.raises(rankwire.SerializationError, match="an actor with restarts"):
        actor(1, Log, (log,), max_restarts=1)
