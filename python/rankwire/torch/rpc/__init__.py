"""Stands in for ``torch.distributed.rpc``: ``import rankwire.torch.rpc as rpc``.

`install` does that for libraries. docs/pytorch.md lists what is supported, and the differences.
"""

from rankwire.torch.rpc import api, constants, functions
from rankwire.torch.rpc._calls import PyRRef, RRef, remote, rpc_async, rpc_sync
from rankwire.torch.rpc._group import (
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    shutdown,
)
from rankwire.torch.rpc._install import install
from rankwire.torch.rpc._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from rankwire.torch.rpc.api import AllGatherStates

__all__ = [
    "AllGatherStates",
    "BackendType",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "api",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "install",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
