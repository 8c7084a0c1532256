"""Reports how many requests the coordinator gets for each operation under two prefixes."""

import re
import threading
import urllib.request

import torch.distributed as dist
from reporting import report

import rankwire.torch

rankwire.init(metrics="127.0.0.1:7001")
ours = rankwire.torch.Store()
store = dist.PrefixStore("inner", dist.PrefixStore("outer", ours))
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def count():
    page = opener.open("http://127.0.0.1:7001/metrics").read().decode()
    return sum(map(int, re.findall(r'rankwire_calls_total.*"coordinator\.store".* (\d+)', page)))


def late_get():
    threading.Timer(1.2, store.set, ("late", "here")).start()
    return store.get("late")


requests = {}
for operation, arguments, expected in [
    (store.set, ("a", "1"), None),
    (store.add, ("n", 2), 2),
    (store.append, ("log", "x"), None),
    (store.compare_set, ("c", "", "y"), b"y"),
    (store.multi_set, (["p", "q"], ["1", "2"]), None),
    (store.multi_get, (["p", "q"],), [b"1", b"2"]),
    (store.get, ("a",), b"1"),
    (store.wait, (["a", "n"],), None),
    (store.check, (["a"],), True),
    (store.delete_key, ("p",), True),
    (store.queue_push, ("jobs", "first"), None),
    (store.queue_len, ("jobs",), 1),
    (store.queue_pop, ("jobs",), b"first"),
    (store.list_keys, (), ["a", "c", "log", "n", "q"]),
    (ours.num_keys, (), 5),
    (late_get, (), b"here"),
]:
    before = count()
    assert operation(*arguments) == expected, operation
    requests[operation.__name__] = count() - before - (operation is late_get)
assert ours.list_keys()[0] == "outer/inner/a"
assert dist.PrefixStore("other", ours).list_keys() == []
report(0, requests)
rankwire.shutdown()
