"""A worker that evaluates its arguments, or else its input's lines, and prints each outcome."""

import re
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import weights

import rankwire

kept = {}
in_thread = ThreadPoolExecutor().submit


def publish(seed, layers, changed=()):
    """The layers in `changed` are those of the next seed."""
    return rankwire.publish("policy", expected(seed, layers, changed))


def expected(seed, layers, changed=()):
    others = {f"layer{index}": weights.layer(f"{seed + 1} {index}") for index in changed}
    return {**weights.model(seed, layers), **others}


def fetch(seed, layers, changed=(), **options):
    """Returns the version, whose value must be what `publish` makes of the same arguments."""
    version, kept["value"] = rankwire.fetch("policy", **options)
    assert weights.same(kept["value"], expected(seed, layers, changed))
    return version


def zeros(layers):
    kept["into"] = {f"layer{index}": np.zeros(weights.MIB, np.uint8) for index in range(layers)}
    return kept["into"]


def broadcast(seed, layers, root, **options):
    value = weights.model(seed, layers)
    sent = value if rankwire.me().rank == root else None
    return weights.same(rankwire.broadcast(sent, root, **options), value)


def all_gather(layers):
    values = rankwire.all_gather(weights.model(rankwire.me().rank, layers))
    return [weights.same(each, weights.model(rank, layers)) for rank, each in enumerate(values)]


def snapshot_bytes():
    """In the memfds that are new since the job formed."""
    return sum(size for inode, size in weights.memory_files().items() if inode not in kept["files"])


def connect():
    for each in rankwire.workers():
        rankwire.rpc_sync(each.name, int)
    rankwire.barrier()
    kept["files"] = weights.memory_files()


def sent_bytes(metrics):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://{metrics}/metrics").read().decode()
    return sum(map(int, re.findall(r"(?m)^rankwire_sent_bytes_total\S* (\d+)", page)))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in sys.argv[1:] or sys.stdin:
        try:
            answer = repr(eval(line))
        except (Exception, KeyboardInterrupt) as error:
            answer = f"{type(error).__name__} {list(getattr(error, 'ranks', ()))} {error}"
        print(answer)
