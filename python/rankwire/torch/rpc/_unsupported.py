"""Refusing distributed autograd and TorchScript."""

from __future__ import annotations

from typing import NoReturn

import torch
import torch.distributed.autograd

_SCRIPTS = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.ScriptMethod)
_enter_context = torch.distributed.autograd.context.__enter__


def refuse_autograd(*_: object) -> NoReturn:
    raise NotImplementedError(
        "distributed autograd is out of scope for rankwire.torch.rpc: call backward() on each "
        "worker, and send the gradients in calls"
    )


def refuse_script(func: object) -> None:
    if isinstance(func, _SCRIPTS):
        raise NotImplementedError(
            "TorchScript is out of scope for rankwire.torch.rpc: call a Python function, which "
            "may run scripted code on its own worker"
        )


def patch_autograd(refusing: bool) -> None:
    """Makes an autograd context raise our error, since PyTorch's would say to initialize RPC."""
    torch.distributed.autograd.context.__enter__ = refuse_autograd if refusing else _enter_context
