"""Starting, changing and ending jobs, with good and bad settings."""

import ctypes
import inspect
import queue
import threading

from scenario import RANK, WAIT_LIMIT, await_key, die, echo, main, raises

import rankwire
from rankwire import rpc_async, rpc_sync

USES = [
    lambda: rpc_sync(0, int),
    lambda: rpc_async(0, int),
    lambda: rankwire.all_gather(1),
    lambda: rankwire.progress(1),
    lambda: rankwire.watch(print),
    *(rankwire.me, rankwire.workers, rankwire.barrier, rankwire.broadcast, rankwire.store),
    *(rankwire.generation, rankwire.regroup, rankwire.leave, rankwire.shutdown),
]
applied = []
local = threading.local()


def misuse():
    for use in USES:
        with raises(rankwire.Error, r"not initialized: call rankwire\.init"):
            use()
    rankwire.init("alone")
    with raises(rankwire.Error, "initialized already"):
        rankwire.init()
    store, future = rankwire.store(), rpc_async("alone", echo, (1,))
    rankwire.shutdown()
    assert future.wait() == 1
    for use in [*USES, store.key_count]:
        with raises(rankwire.Error, "has shut down"):
            use()


def bad_settings():
    for settings, text in [
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"master": "no port"}, "no port"),
        ({"threads": -1}, "threads"),
        ({"secret": "short"}, "32"),
        ({"certs": "/no/such/folder"}, "/no/such/folder"),
        ({"workers": [7]}, r"workers\[0\]"),
        ({"workers": [("a", "first", "127.0.0.1", 1)]}, r"workers\[0\]"),
        ({"workers": [(None, 0, "127.0.0.1", 1)]}, r"workers\[0\]"),
        ({"workers": [b"127.0.0.1:1"]}, r"workers\[0\]"),
        ({"workers": {"127.0.0.1:1"}}, "give a list"),
        ({"max_payload": -1}, "max_payload is -1"),
        ({"workers": "127.0.0.1:1"}, "give a list"),
        ({"workers": {"a": "127.0.0.1:1"}}, "give a list"),
    ]:
        with raises(rankwire.ConfigError, text):
            rankwire.init(**settings)
    for settings, text in [
        ({"thread_count": 1}, "'thread_count': did you mean 'threads'"),
        ({"join_timeout": 1}, "did you mean 'timeout'"),
        ({"name": 0}, "name must be a str, not int"),
        ({"rank": "0"}, "rank must be an int, not str"),
        ({"call_timeout": "5"}, "call_timeout must be a number"),
        ({"secret": b"hidden"}, "secret must be a str, not bytes$"),
        ({"insecure": "0"}, "insecure must be True or False"),
        ({"allow_pickle": None}, "allow_pickle must be True or False"),
        ({"allow_pickle": "False"}, "allow_pickle must be True or False"),
    ]:
        with raises(TypeError, text):
            rankwire.init(**settings)
    with raises(rankwire.Timeout, "rank") as caught:
        rankwire.init(world_size=3, timeout=0.3)
    assert caught.exception.ranks[-2:] == (1, 2)
    rankwire.init(max_payload=1 << 20)
    with raises(rankwire.Error, "max_payload"):
        rpc_sync(0, len, (bytes(2 << 20),))
    with raises(rankwire.Error, "max_payload"):
        rpc_sync(0, bytes, (2 << 20,))
    assert rpc_sync(0, len, ("ok",)) == 2
    rankwire.shutdown()


def insisting_on_tls():
    for settings in [{}, {"secret": " "}, {"certs": None}]:
        with raises(rankwire.ConfigError, "RANKWIRE_INSECURE is set: unset it"):
            rankwire.init(insecure=False, **settings)
    for settings in [{"insecure": False, "secret": "s" * 32}, {"insecure": True}, {}]:
        rankwire.init(**settings)
        rankwire.shutdown()


def from_table(first, second):
    ip, port = second.split(":")
    rankwire.init(workers=[first, ("server", 1, ip, int(port))], connect_timeout=WAIT_LIMIT)
    assert [each.name for each in rankwire.workers()] == ["worker0", "server"]
    assert rpc_sync(1 - RANK, rankwire.me).rank == 1 - RANK
    rankwire.shutdown()


def from_untidy_table(first, second):
    ip, port = second.split(":")
    lines = [f"\ufeff {first} \r\n", "\r\n", f" server , 1, {ip} , {port}\r\n".split(","), ""]
    rankwire.init(workers=lines, connect_timeout=WAIT_LIMIT)
    table = [(each.name, each.rank, f"{each.ip}:{each.port}") for each in rankwire.workers()]
    assert table == [("worker0", 0, first), ("server", 1, second)]
    assert rpc_sync(1 - RANK, rankwire.me).rank == 1 - RANK
    rankwire.shutdown()


def public_names():
    assert sorted(rankwire.__all__) == [name for name in dir(rankwire) if name[0] != "_"]
    for module in (rankwire, rankwire.nccl):
        for name in module.__all__:
            value = getattr(module, name)
            assert value.__doc__, name
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                assert member[0] == "_" or method.__doc__, f"{name}.{member}"


def apply(function):
    applied.append(function())


def main_script():
    rankwire.init()
    rpc_sync(1 - RANK, apply, (lambda: "here",))
    rankwire.shutdown()
    assert applied == ["here"]


class Reentrant:
    """Its destructor takes the GIL from C, as a tensor's does."""

    callback = ctypes.CFUNCTYPE(None)(lambda: None)

    def __del__(self):
        self.callback()


def count_on_this_thread():
    local.kept = Reentrant()
    local.count = getattr(local, "count", 0) + 1
    return threading.get_native_id(), local.count


def thread_locals():
    rankwire.init()
    counts = {}
    for _ in range(200):
        thread, count = rpc_sync(0, count_on_this_thread)
        assert count == counts.get(thread, 0) + 1
        counts[thread] = count
    assert len(counts) < 200
    rankwire.shutdown()


def early_shutdown():
    rankwire.init()
    if RANK == 1:
        rankwire.store().set("leaving", "")
    else:
        rankwire.store().wait("leaving")
        futures = [rpc_async(1, rpc_sync, (0, echo, (number,))) for number in range(200)]
    rankwire.shutdown()
    if RANK == 0:
        assert [each.result(0) for each in futures] == list(range(200))


class NeedsAgent:
    """As a CUDA tensor does, to be unpickled."""

    def __reduce__(self):
        return rankwire.generation, ()


def late_reader():
    rankwire.init()
    future = rpc_async(0, NeedsAgent)
    rankwire.shutdown()
    assert future.wait() == 1


def full_queue():
    """The caller fills the queue to its own handlers, which need the GIL to empty it."""
    rankwire.init(queue_bytes=1 << 16)
    futures = [rpc_async(0, len, (bytes(30_000),)) for _ in range(300)]
    assert {each.wait() for each in futures} == {30_000}
    rankwire.shutdown()


def watch_states():
    events = queue.Queue()
    rankwire.watch(lambda worker, cause: events.put((worker.name, worker.state, cause)))
    rankwire.barrier()
    return lambda: events.get(timeout=WAIT_LIMIT)


def stall():
    rankwire.init(stall_timeout=0.2)
    next_event = watch_states()
    if RANK == 0:
        rpc_sync(1, rankwire.progress, (1,))
        assert next_event() == ("worker1", "STALLED", "")
        rpc_sync(1, rankwire.progress, (2,))
        assert next_event() == ("worker1", "RUNNING", "")
    rankwire.shutdown()


def kill_and_regroup():
    rankwire.init()
    next_event = watch_states()
    if RANK == 1:
        rankwire.store().wait(["never 0 begun", "never 2 begun"])
        die()
    future = rpc_async(1, await_key, (f"never {RANK}",))
    for wait in [future.wait, rankwire.barrier, lambda: rpc_sync("worker1", int)]:
        with raises(rankwire.WorkerLost, "worker1") as caught:
            wait()
        assert caught.exception.ranks == (1,)
    name, state, cause = next_event()
    assert (name, state, bool(cause)) == ("worker1", "LOST", True)
    assert rankwire.regroup(min_workers=2) == rankwire.generation() == 2
    assert rankwire.all_gather(rankwire.me()[:2]) == [("worker0", 0), ("worker2", 1)]
    assert rpc_sync(1, rankwire.me).name == "worker2"
    assert rankwire.store().check("never 0 begun")
    rankwire.shutdown()


def leave():
    rankwire.init()
    next_event = watch_states()
    if RANK == 2:
        rankwire.leave()
        with raises(rankwire.Error, "has shut down"):
            rankwire.me()
        return
    assert next_event() == ("worker2", "COMPLETED", "")
    assert rankwire.regroup() == 2
    assert rankwire.all_gather(RANK) == [0, 1]
    rankwire.shutdown()


def hold_gil():
    """Both do, so the coordinator's own process is covered too."""
    rankwire.init()
    changes = []
    rankwire.watch(lambda worker, _: changes.append(worker))
    future = rpc_async(1 - RANK, await_key, ("released",))
    ctypes.PyDLL(None).sleep(3)
    rankwire.store().set("released", "")
    assert future.wait() == b""
    assert [each.state for each in rankwire.workers()] == ["RUNNING"] * 2
    assert not changes
    rankwire.barrier()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
