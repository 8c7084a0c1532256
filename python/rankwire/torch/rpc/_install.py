"""Putting Rankwire's RPC in the place of PyTorch's, in this process and in those that it starts."""

from __future__ import annotations

import functools
import multiprocessing.spawn
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankwire._process_state import misuse
from rankwire.torch import _patching
from rankwire.torch.rpc import _group, _options, api, constants, functions

_PACKAGE = "torch.distributed.rpc"
_SUBMODULES = ("api", "backend_registry", "constants", "functions", "options")
_MODULES = (_PACKAGE, *(f"{_PACKAGE}.{each}" for each in _SUBMODULES), "torch._C._distributed_rpc")


def _our_names() -> dict[str, object]:
    sources = {
        constants: [name for name in vars(constants) if name.isupper()],
        api: api.__all__,
        functions: functions.__all__,
        _group: ["init_rpc", "is_available"],
        _options: ["BackendType", "RpcBackendOptions", "TensorPipeRpcBackendOptions"],
    }
    return {name: getattr(module, name) for module, names in sources.items() for name in names}


def _module(name: str) -> ModuleType:
    """A PyTorch that was built without RPC lacks most of them."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = ModuleType(name)
        setattr(sys.modules[parent], child, sys.modules[name])
    return sys.modules[name]


def _rebind(replacements: dict[int, object]) -> None:
    """Reaches what was imported by name before now, as ``import torch`` does with ``RRef``."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]


class _CallOnLoad:
    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _preparation_data(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A child of ``spawn`` or ``forkserver`` unpickles this before it imports the main module."""
    data = original(name)
    find_rankwire = _CallOnLoad(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]})
    return {**data, "rankwire": (find_rankwire, _CallOnLoad(install))}


@functools.cache
def install() -> None:
    """Makes ``torch.distributed.rpc`` mean this package, for libraries that are built on it.

    It holds in this process, and in those that ``multiprocessing`` starts from it.

    Raises:
        Error: PyTorch's own RPC is running.
    """
    if getattr(sys.modules.get(_PACKAGE), "_is_current_rpc_agent_set", bool)():
        raise misuse("PyTorch's own RPC is running: call install() before init_rpc()")
    ours, namespaces = _our_names(), [vars(_module(name)) for name in _MODULES]
    # This list keeps them alive, so that their ids stay theirs.
    theirs = [(each[name], name) for each in namespaces for name in ours if name in each]
    for each in namespaces:
        each.update(ours)
    _rebind({id(value): ours[name] for value, name in theirs if callable(value)})
    _patching.wrap(multiprocessing.spawn, "get_preparation_data", _preparation_data)
