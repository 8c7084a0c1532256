"""The items of a `State`: which part of each is replicated, and how each is restored.

`Values` has an object's ``state_dict()``, or a plain value, under each item's name. They come in
three parts, which `merge` joins:

    weights    parameters and the optimizers' tensors: large, and the same on every rank
    settings   learning rates, schedulers and gradient scalers: small, and the same on every rank
    own        all the rest: buffers, the place in the data, plain values and random generators
"""

from __future__ import annotations

import copy
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwire._shards import is_distributed

Values = dict[str, Any]

# The name of the process's own random generators, which no item can have.
RANDOM = "random generators"

# Among a module's own values: which of its submodules are in training mode.
_TRAINING = "training modes"

_SETTINGS = (LRScheduler, torch.amp.GradScaler)


def has_state_dict(value: object) -> bool:
    methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return methods and not isinstance(value, type)


def map_leaves(value: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    """Copies dicts, lists and tuples. `change` gets each other value, and its dotted path."""
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, item in value.items():
            made[key] = map_leaves(item, change, f"{path}.{key}" if path else str(key))
        return made
    if type(value) in (list, tuple):
        return type(value)(map_leaves(x, change, f"{path}.{at}") for at, x in enumerate(value))
    return change(value, path)


def leaves(value: object) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, lambda leaf, _: found.append(leaf))
    return found


def check(name: str, item: object) -> None:
    """Refuses what would be restored as a copy that the program does not use."""
    if has_state_dict(item):
        return
    if isinstance(item, torch.utils.data.DataLoader | torch.utils.data.Sampler | Iterator):
        raise TypeError(
            f"{name} is a {type(item).__name__}, which cannot say how far it has come: use "
            "rankwire.torch.DataLoader, or a loader that has a state_dict"
        )
    if any(map(has_state_dict, leaves(item))):
        raise TypeError(f"{name} holds objects that have a state_dict: give each a name of its own")


def unwrapped(item: Any) -> Any:
    return item.module if isinstance(item, DistributedDataParallel) else item


def parameters(item: object) -> list[Any]:
    if isinstance(item, Optimizer):
        return [each for group in item.param_groups for each in group["params"]]
    return list(item.parameters()) if isinstance(item, torch.nn.Module) else []


def _of_module(module: torch.nn.Module, *, trained: bool) -> Values:
    entries = unwrapped(module).state_dict(keep_vars=True).items()
    return {
        key: each.detach() if isinstance(each, torch.Tensor) else each
        for key, each in entries
        if isinstance(each, torch.nn.Parameter) == trained
    }


@functools.cache
def _saves_as_usual(kind: type) -> bool:
    methods = "state_dict", "_save_to_state_dict", "get_extra_state"
    return all(getattr(kind, each) is getattr(torch.nn.Module, each) for each in methods)


def _buffers(module: torch.nn.Module) -> Values:
    """As `_of_module`, which is slow enough to show in a step, unless some module needs that."""
    found: Values = {}
    for path, each in module.named_modules(remove_duplicate=False):
        kind: type = type(each)
        if each._state_dict_hooks or each._state_dict_pre_hooks or not _saves_as_usual(kind):
            return _of_module(module, trained=False)
        for key, buffer in each._buffers.items():
            if buffer is not None and key not in each._non_persistent_buffers_set:
                found[f"{path}.{key}" if path else key] = (
                    buffer.detach() if buffer.requires_grad else buffer
                )
    return found


def weights(items: Mapping[str, Any]) -> Values:
    """Its tensors are the items' own, not copies. So are those of the other two parts."""
    found: Values = {}
    for name, item in items.items():
        if isinstance(item, torch.nn.Module):
            found[name] = _of_module(item, trained=True)
        elif isinstance(item, Optimizer):
            found[name] = {k: v for k, v in item.state_dict().items() if k != "param_groups"}
    return found


def settings(items: Mapping[str, Any]) -> Values:
    found: Values = {}
    for name, item in items.items():
        if isinstance(item, Optimizer):
            found[name] = {"param_groups": item.state_dict()["param_groups"]}
        elif isinstance(item, _SETTINGS):
            found[name] = item.state_dict()
    return found


def _random_state() -> Values:
    found: Values = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy.random" in sys.modules:
        found["numpy"] = sys.modules["numpy.random"].get_state()
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state()
    return found


def set_random_state(saved: Values) -> None:
    random.setstate(saved["python"])
    torch.set_rng_state(saved["torch"])
    if "numpy" in saved:
        import numpy.random  # type: ignore[import-not-found]

        numpy.random.set_state(saved["numpy"])
    if "cuda" in saved:
        torch.cuda.set_rng_state(saved["cuda"])


def own(items: Mapping[str, Any]) -> Values:
    """A plain value is in a list of one, which tells it from an object's state."""
    found: Values = {RANDOM: _random_state()}
    for name, item in items.items():
        if isinstance(item, torch.nn.Module):
            modes = bytes(each.training for each in item.modules())
            found[name] = {**_buffers(item), _TRAINING: modes}
        elif not has_state_dict(item):
            found[name] = [item]
        elif not isinstance(item, (Optimizer, *_SETTINGS)):
            found[name] = {"state": item.state_dict()}
    return found


def merge(*parts: Values) -> Values:
    merged: Values = {}
    for part in parts:
        for name, value in part.items():
            merged[name] = {**merged[name], **value} if name in merged else value
    return merged


def everything(items: Mapping[str, Any]) -> Values:
    return merge(weights(items), settings(items), own(items))


def is_plain(saved: object) -> bool:
    return isinstance(saved, list)


def is_opaque(saved: Values) -> bool:
    """Whether it is of an object that is no module, optimizer, scheduler or gradient scaler."""
    return saved.keys() == {"state"}


@dataclass
class Shard:
    """A DTensor without its device mesh, which lasts only as long as a process group."""

    mesh: tuple[Any, ...]
    # Takes the mesh of a later group, and returns the DTensor.
    rebuild: Callable[[Any], Any]


def describe_mesh(mesh: Any) -> tuple[Any, ...]:
    return mesh.mesh_dim_names, mesh.ndim, mesh.mesh.tolist()


def _on_mesh(shard: Shard, items: Mapping[str, Any]) -> Any:
    tensors = (each for item in items.values() for each in parameters(item))
    for_shard = (each.device_mesh for each in tensors if is_distributed(each))
    alike = [x for x in for_shard if (x.mesh_dim_names, x.ndim) == shard.mesh[:2]]
    if not alike:
        raise ValueError(
            "a DTensor of the state has a device mesh that none of its parameters has: shard the "
            "model as before, and assign it first"
        )
    same = (each for each in alike if describe_mesh(each) == shard.mesh)
    return shard.rebuild(next(same, alike[0]))


def _load_optimizer(optimizer: Optimizer, saved: Values) -> None:
    """It would keep the given tensors, and change them."""
    present = {id(each) for each in leaves(list(optimizer.state.values()))}

    def separate(leaf: Any, _: str) -> Any:
        return leaf.clone() if isinstance(leaf, torch.Tensor) and id(leaf) not in present else leaf

    optimizer.load_state_dict(map_leaves(saved, separate))


def load_options(items: Mapping[str, Any], values: Values) -> None:
    """Restores the optimizers' learning rates and the like."""
    for name, item in items.items():
        if isinstance(item, Optimizer) and name in values:
            for group, saved in zip(item.param_groups, values[name]["param_groups"], strict=True):
                group.update(copy.deepcopy({k: v for k, v in saved.items() if k != "params"}))


def load(items: Mapping[str, Any], name: str, saved: Values) -> None:
    """Restores an item that has a ``state_dict``, and clears what an unfinished step left."""
    item = unwrapped(items[name])
    saved = map_leaves(saved, lambda x, _: _on_mesh(x, items) if isinstance(x, Shard) else x)
    if isinstance(item, torch.nn.Module):
        entries = item.state_dict()  # It has the modules' versions too.
        entries.clear()
        entries.update(saved)
        modules, modes = list(item.modules()), entries.pop(_TRAINING, b"")
        item.load_state_dict(entries)
        if len(modules) == len(modes):  # A checkpoint's model may have been wrapped differently.
            for module, mode in zip(modules, modes, strict=True):
                module.training = bool(mode)
    elif isinstance(item, Optimizer):
        _load_optimizer(item, saved)
    else:
        item.load_state_dict(saved if isinstance(item, _SETTINGS) else saved["state"])
    for each in parameters(item):
        each.grad = None
    if isinstance(item, torch.amp.GradScaler) and item.is_enabled():
        item._per_optimizer_states.clear()  # Or it would take the next gradients to be unscaled.


def _with_parameters_of(item: Any, value: Any) -> Any:
    """Restores in place the parameters in a container, since an optimizer may have them too."""
    held: Values = {}

    def note(leaf: Any, path: str) -> None:
        is_trained = isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf
        if is_trained or isinstance(leaf, torch.nn.Parameter):
            held[path] = leaf

    map_leaves(item, note)
    return map_leaves(value, lambda x, path: load_plain(held.get(path), x)) if held else value


def load_plain(item: Any, value: Any) -> Any:
    """Returns `item` with that value if it can be changed in place, or else the value."""
    numpy = sys.modules.get("numpy")
    if type(item) is not type(value):
        return value
    if isinstance(item, dict) or type(item) in (list, tuple):
        value = _with_parameters_of(item, value)
    if isinstance(item, torch.Tensor) and (item.shape, item.dtype) == (value.shape, value.dtype):
        item.detach().copy_(value.detach())
        item.grad = None
    elif isinstance(item, torch.Generator):
        item.set_state(value.get_state())
    elif isinstance(item, random.Random):
        item.setstate(value.getstate())
    elif isinstance(item, list):
        item[:] = value
    elif isinstance(item, dict | set):
        item.clear()
        item.update(value)
    elif numpy and isinstance(item, numpy.random.Generator):
        item.bit_generator.state = value.bit_generator.state
    elif numpy and isinstance(item, numpy.random.RandomState):
        item.set_state(value.get_state(legacy=False))
    elif (
        numpy
        and isinstance(item, numpy.ndarray)
        and item.flags.writeable
        and ((item.shape, item.dtype) == (value.shape, value.dtype))
    ):
        item[...] = value
    else:
        return value
    return item
