"""The three RPC layers. Each gives a module with `rpc_sync` and `rpc_async` of one signature."""

from __future__ import annotations

import ctypes
import importlib
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

# Unbundled, the extension needs the toolchain's libstdc++, and PyTorch would load the system's.
from bench.python.ours import join_rankwire

# isort: split
import torch
import torch.distributed.rpc

from bench.processes import free_address
from bench.python.jobs import Join, Place

OURS_SHM = "rankwire-shm"
OURS_TLS = "rankwire-tls"
OURS_PLAIN = "rankwire-plain"
TORCH_SHM = "torch-shm"
TORCH_TCP = ("torch-tcp-basic", "torch-tcp-mpt")
# On one host, PyTorch is given whichever of its transports did best.
TORCH_ANY = (TORCH_SHM, *TORCH_TCP)
PADDLE = "paddle"


@contextmanager
def _torch(place: Place, **settings: Any) -> Iterator[Any]:
    rpc = torch.distributed.rpc
    warnings.simplefilter("ignore")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{place.address}", **settings)
    name = f"worker{place.rank}"
    rpc.init_rpc(name, rank=place.rank, world_size=place.size, rpc_backend_options=options)
    yield rpc
    # Rank 0 may close its store while another rank still waits for its last answer.
    with suppress(torch.distributed.DistNetworkError):
        rpc.shutdown()


@contextmanager
def _paddle(place: Place) -> Iterator[Any]:
    rpc = importlib.import_module("paddle.distributed.rpc")
    os.environ["PADDLE_WORKER_ENDPOINT"] = free_address()
    rpc.init_rpc(f"worker{place.rank}", place.rank, place.size, place.address)
    yield rpc
    rpc.shutdown()


def _import_paddle() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paddle = importlib.import_module("paddle")
    importlib.import_module("paddle.distributed.rpc.rpc").logger.setLevel(logging.ERROR)
    # Its brpc refuses a message over 64 MiB, and Paddle has no setting for that.
    library = ctypes.CDLL(paddle.base.libpaddle.__file__)
    for flag in ("5fLU6419FLAGS_max_body_size", "5fLI6432FLAGS_socket_max_unwritten_bytes"):
        ctypes.c_int64.in_dll(library, f"_ZN4brpc{flag}E").value = 1 << 30
    return paddle


def prepare(names: Iterable[str]) -> str:
    """Imports what these contenders need, and returns the peers' versions."""
    versions = f"PyTorch {torch.__version__}"
    if PADDLE in names:
        versions += f", Paddle {_import_paddle().__version__}"
    return versions


def to_tensor(rpc: Any, array: Any) -> Any:
    """Paddle cannot pickle its tensors. It keeps the array, and is not charged for converting."""
    return array if rpc.__name__.startswith("paddle") else torch.from_numpy(array).clone()


CONTENDERS: dict[str, Join] = {
    OURS_SHM: join_rankwire,
    # TensorPipe's own choice on one host: shared memory, and cross-memory attach for tensors.
    TORCH_SHM: _torch,
    OURS_TLS: partial(join_rankwire, transport="grpc"),
    TORCH_TCP[0]: partial(_torch, _transports=["uv"], _channels=["basic"]),
    OURS_PLAIN: partial(join_rankwire, transport="grpc", insecure=True),
    TORCH_TCP[1]: partial(_torch, _transports=["uv"], _channels=["mpt_uv"]),
    PADDLE: _paddle,
}
