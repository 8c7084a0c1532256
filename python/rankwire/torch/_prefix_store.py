"""Queues and ``list_keys`` for a ``PrefixStore`` over one of our stores.

PyTorch's C++ forwards every other method to a store that is written in Python, and not these.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankwire.torch import _generation, _patching

# While `keys` is there, `Store.check` puts its argument into it, and asks nobody.
probe = threading.local()


def _unwrap(store: dist.PrefixStore) -> tuple[Any, str]:
    """Returns our store, and the whole prefix. Only a key that has passed through shows that."""
    probe.keys = []
    try:
        store.check([""])
        return store._underlying_non_prefix_store, probe.keys[0]
    finally:
        del probe.keys


def _forward(
    name: str, original: Callable[..., Any], store: Any, /, *args: Any, **keywords: Any
) -> Any:
    if _generation.of_store(store) is None:
        return original(store, *args, **keywords)
    ours, prefix = _unwrap(store)
    if name == "list_keys":
        return ours._keys_under(prefix)
    key, rest = (args[0], args[1:]) if args else (keywords.pop("key"), ())
    return getattr(ours, name)(prefix + key, *rest, **keywords)


@functools.cache
def install() -> None:
    for name in ("list_keys", "queue_len", "queue_pop", "queue_push"):
        _patching.wrap(dist.PrefixStore, name, functools.partial(_forward, name))
