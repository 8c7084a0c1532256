"""PyTorch calls `register` as it starts, so that ``init_method="rankwire://"`` needs no import,
and so that a worker which is running already sees the process groups.

This lies outside the package, so that a process which does not use Rankwire loads none of that.
"""

import importlib
import sys
from typing import Any


def _rendezvous(url: str, **options: Any) -> Any:
    return importlib.import_module("rankwire.torch._group").rendezvous(url, **options)


def register() -> None:
    if (module := sys.modules.get("torch.distributed.rendezvous")) is not None:
        module._rendezvous_handlers.setdefault("rankwire", _rendezvous)
        if (state := sys.modules.get("rankwire._process_state")) and state.peek() is not None:
            importlib.import_module("rankwire.torch")
