"""Stands in for ``torch.distributed.rpc``: ``import rankwire.torch.rpc as rpc``.

docs/pytorch.md lists what is supported, and the differences.
"""

from rankwire.torch.rpc import functions
from rankwire.torch.rpc._calls import PyRRef, RRef, remote, rpc_async, rpc_sync
from rankwire.torch.rpc._group import (
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    shutdown,
)
from rankwire.torch.rpc._options import BackendType, TensorPipeRpcBackendOptions

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
