"""RPC and coordination for distributed training jobs, over mutual TLS.

::

    import rankwire

    rankwire.init()
    print(rankwire.rpc_sync(0, pow, args=(2, 10)))
    rankwire.shutdown()
"""

import importlib as _importlib
import sys as _sys

# It would load the extension, and crash.
if "t" in _sys.abiflags:
    raise ImportError("Rankwire needs a CPython with the GIL, and this one is free-threaded")

try:
    _importlib.import_module("rankwire._native")
except ModuleNotFoundError as error:
    if error.name != "rankwire._native":
        raise
    raise ImportError(
        f"{__path__[0]} has only Rankwire's sources: run `pip install .` in the checkout, or "
        "`./dev bazel build //python` and put bazel-bin/python on PYTHONPATH"
    ) from None

from rankwire import _hooks, _spare, nccl  # noqa: F401
from rankwire._actors import Actor, actor, find_actor
from rankwire._calls import rpc_async, rpc_sync
from rankwire._collectives import all_gather, barrier, broadcast
from rankwire._errors import (
    ConfigError,
    Error,
    PermissionDenied,
    RemoteError,
    SerializationError,
    Timeout,
    WorkerLost,
)
from rankwire._future import Future
from rankwire._groups import Group, group
from rankwire._lending import lend
from rankwire._lifecycle import init, leave, shutdown
from rankwire._rref import RRef, remote
from rankwire._serving import Call, Deferred, current_call, function
from rankwire._snapshots import fetch, publish, unpublish
from rankwire._store import Store, store
from rankwire._workers import WorkerInfo, generation, me, progress, regroup, watch, worker, workers

__version__ = "0.2.0"

__all__ = [
    "Actor",
    "Call",
    "ConfigError",
    "Deferred",
    "Error",
    "Future",
    "Group",
    "PermissionDenied",
    "RRef",
    "RemoteError",
    "SerializationError",
    "Store",
    "Timeout",
    "WorkerInfo",
    "WorkerLost",
    "actor",
    "all_gather",
    "barrier",
    "broadcast",
    "current_call",
    "fetch",
    "find_actor",
    "function",
    "generation",
    "group",
    "init",
    "leave",
    "lend",
    "me",
    "nccl",
    "progress",
    "publish",
    "regroup",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "store",
    "unpublish",
    "watch",
    "worker",
    "workers",
]
