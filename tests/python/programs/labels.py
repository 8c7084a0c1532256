"""The name under which a pickled call appears in errors and in metrics."""

import functools
import re
import urllib.request

from scenario import RANK, await_cancellation, await_key, die, echo, main, raises, wait_until

import rankwire
import rankwire.paddle
from rankwire import remote, rpc_async, rpc_sync


class Counter:
    def __call__(self):
        pass

    def increment(self):
        pass

    def hang(self, key):
        await_cancellation(key)


def called(qualname, module="m"):
    def function():
        pass

    function.__qualname__, function.__module__ = qualname, module
    return function


def served(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://{address}/metrics").read().decode()
    return set(re.findall(r'rankwire_calls_total\{.*function="(.*)",code="OK"', page))


def in_metrics(address):
    rankwire.init(metrics=address if RANK == 1 else None)
    if RANK == 0:
        rpc_sync(1, pow, (2, 3))
        rpc_async(1, echo, (1,)).wait()
        rpc_sync(1, lambda: None)
        inner = functools.partial(divmod)
        inner.attribute = "keeps Python from merging it into the next"
        rpc_sync(1, functools.partial(inner, 7), (2,))
        rpc_sync(1, Counter())
        rpc_sync(1, Counter().increment)
        rpc_sync(1, [].append, (1,))
        rpc_sync(1, called('a"b\n'))
        rpc_sync(1, called("é" * 200))
        rpc_sync(1, called("lone", module="\ud800"))
        rankwire.paddle.rpc_sync("worker1", abs, (1,))
        rankwire.paddle.rpc_async("worker1", hex, (1,)).wait()
        table = remote(1, dict)
        table.rpc_sync().update(a=1)
        table.rpc_async().get("a").wait()
        table.remote().copy().to_here()
        expected = {
            *("builtins.pow", "scenario.echo", "__main__.in_metrics.<locals>.<lambda>"),
            *("builtins.divmod", "__main__.Counter", "__main__.Counter.increment", "list.append"),
            *(r"m.a\"b\\x0a", "m." + "é" * 79, "lone", "builtins.abs", "builtins.hex"),
            *("builtins.dict", "RRef.update", "RRef.get", "RRef.copy", "RRef.to_here"),
        }
        # A call is counted just after its reply has left.
        wait_until(lambda: print(served(address) ^ expected) or served(address) >= expected)
        assert all(name.startswith("rankwire._") for name in served(address) - expected)
    rankwire.shutdown()


def in_errors():
    rankwire.init()
    if RANK == 0:
        counter = remote(1, Counter)
        for name, use in [
            (
                "scenario.await_cancellation",
                lambda: rpc_sync(1, await_cancellation, ("a",), timeout=0.05),
            ),
            ("RRef.hang", lambda: counter.rpc_async(timeout=0.05).hang("b").wait()),
            ("scenario.await_key", remote(1, await_key, ("never",), timeout=0.05).to_here),
        ]:
            with raises(rankwire.Timeout, f'^calling "{name}" on worker "worker1"'):
                use()
        with raises(rankwire.WorkerLost, '^calling "scenario.die": worker "worker1"'):
            rpc_sync(1, die)
        with raises(rankwire.WorkerLost, '^calling "scenario.echo": worker "worker1"'):
            rpc_sync(1, echo, (1,))
        rankwire.regroup()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
