"""PyTorch's options, and what they mean to Rankwire."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from rankwire._errors import config_error
from rankwire.torch.rpc import constants

# The port of a process group's store is left to it, as common/config does with MASTER_PORT.
_PORT_OFFSET = 1000
_LAST_PORT = 65535


class BackendType(enum.Enum):
    """Has the one name that PyTorch programs give. Rankwire carries the calls."""

    TENSORPIPE = enum.auto()

    def __repr__(self) -> str:
        return str(self)


@dataclass
class RpcBackendOptions:
    """The options that every backend has.

    Attributes:
        rpc_timeout: The seconds that a call may take if it sets no timeout; 0 for no limit.
        init_method: ``env://``, its synonym ``rankwire://``, or ``tcp://host:port``.
    """

    rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC
    init_method: str = constants.DEFAULT_INIT_METHOD


@dataclass(kw_only=True)
class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options of `init_rpc`.

    Attributes:
        num_worker_threads: How many functions run at once.
        device_maps: `init_rpc` refuses any.
        devices: Likewise.
    """

    num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS
    device_maps: dict[str, dict[Any, Any]] = field(default_factory=dict)
    devices: list[Any] = field(default_factory=list)
    # These choose among TensorPipe's transports, and have no effect.
    _transports: list[str] | None = None
    _channels: list[str] | None = None

    def __post_init__(self) -> None:
        self.device_maps = dict(self.device_maps or {})
        self.devices = list(self.devices or [])

    def set_device_map(self, to: str, device_map: dict[Any, Any]) -> None:
        """Adds to `device_maps`, which `init_rpc` refuses."""
        self.device_maps[to] = {**self.device_maps.get(to, {}), **device_map}

    def set_devices(self, devices: list[Any]) -> None:
        """Sets `devices`, which `init_rpc` refuses."""
        self.devices = list(devices)


def check(backend: Any, options: Any) -> None:
    """Checks names and attributes rather than types, so that PyTorch's own objects are accepted."""
    if backend is not None and not (
        isinstance(backend, enum.Enum) and backend.name in BackendType.__members__
    ):
        raise TypeError(f"the backend is {backend!r}: give BackendType.TENSORPIPE, or None")
    if not hasattr(options, "num_worker_threads"):
        raise TypeError(
            f"rpc_backend_options is {options!r}: give a TensorPipeRpcBackendOptions, or None"
        )
    if any(options.device_maps.values()) or options.devices:
        raise config_error(
            "device_maps and devices are not supported: remove them. A CUDA tensor arrives on the "
            "device of the receiver's local rank, or on the one that rankwire.init(cuda_device=) "
            "has chosen before init_rpc"
        )
    if options.num_worker_threads < 1:
        raise config_error(f"num_worker_threads is {options.num_worker_threads}: give 1 or more")
    if not options.rpc_timeout >= 0:
        raise config_error(f"rpc_timeout is {options.rpc_timeout}: give seconds, or 0 for no limit")


def master(init_method: str) -> str | None:
    """Returns where rank 0 hosts the coordinator, or None if the environment says."""
    url = urlsplit(init_method.strip())
    if url.scheme not in {"env", "rankwire", "tcp"}:
        raise config_error(
            f"the init_method {init_method!r} is not supported: use env://, or tcp://host:port "
            "with rank 0's host"
        )
    if url.query:
        raise config_error(
            f"the init_method {init_method!r} has a query: remove it, and give rank and "
            "world_size to init_rpc"
        )
    if url.scheme != "tcp":
        return None
    if url.port is None:
        raise ValueError(f"the init_method {init_method!r} has no port: use tcp://host:port")
    return _beside(url.netloc.rpartition(":")[0], url.port)


def master_from_environment() -> str:
    """For the groups for which `rankwire.init` would not look at ``MASTER_ADDR``."""
    host, port = (os.environ.get(each, "").strip() for each in ("MASTER_ADDR", "MASTER_PORT"))
    if not (host and port.isdecimal()):
        raise ValueError(
            "init_rpc needs an address: set MASTER_ADDR and MASTER_PORT, or give an init_method of "
            "tcp://host:port"
        )
    return _beside(f"[{host.strip('[]')}]" if ":" in host else host, int(port))


def _beside(host: str, port: int) -> str:
    return f"{host}:{port + (_PORT_OFFSET if port + _PORT_OFFSET <= _LAST_PORT else -_PORT_OFFSET)}"
