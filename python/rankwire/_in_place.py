"""Writes a value into another of the same structure, for ``fetch(into=...)``.

Everything is checked before anything is written.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from rankwire._shards import Pieces

_KEYS_SHOWN = 3


class _MismatchError(Exception):
    pass


@dataclass(frozen=True)
class _Kind:
    """A framework's tensors."""

    module: str
    type_name: str
    # Why a target cannot take the value, beyond its shape and dtype; or None.
    obstacle: Callable[[Any, Any], str | None]
    # The same for tensors that are one, as tied weights are; or None if that is not known.
    place: Callable[[Any], object]
    equal: Callable[[Any, Any], bool]
    copy: Callable[[Any, Any], object]


def _repeats_elements(shape: Any, strides: Any) -> str | None:
    repeats = any(count > 1 and step == 0 for count, step in zip(shape, strides, strict=True))
    return "repeats its elements, as an expanded one does" if repeats and all(shape) else None


def _torch_obstacle(target: Any, value: Any) -> str | None:
    torch = sys.modules["torch"]
    if target.is_meta and not value.is_meta:
        return "is on the meta device, which keeps no data"
    if target.layout != value.layout:
        return f"has the layout {target.layout}, not {value.layout}"
    compressed = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
    if target.layout in compressed and target.values().shape != value.values().shape:
        return f"stores {target.values().numel()} elements, not {value.values().numel()}"
    wrappers = [each.__torch_dispatch__ for each in (type(target), type(value))]
    if wrappers[0] is not wrappers[1]:
        return f"is a {type(target).__name__}, not a {type(value).__name__}"
    if _torch_place(target) is None or target.layout is not torch.strided:
        return None
    if target.untyped_storage().nbytes() == 0:
        return "has had its storage freed"
    return _repeats_elements(target.shape, target.stride())


def _torch_place(tensor: Any) -> object:
    torch = sys.modules["torch"]
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not plain or tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def _torch_equal(left: Any, right: Any) -> bool:
    return bool(((left == right) | ((left != left) & (right != right))).all())


def _torch_copy(target: Any, value: Any) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(value)


def _numpy_obstacle(target: Any, value: Any) -> str | None:
    if hasattr(value, "mask") and not hasattr(target, "mask"):
        return "has no mask, and the value has one"
    if not target.flags.writeable:
        return "is read-only"
    return _repeats_elements(target.shape, target.strides)


def _paddle_obstacle(target: Any, _: Any) -> str | None:
    if 0 in target.shape:
        return None
    if not target._is_initialized():
        return "has no memory yet, as under LazyGuard: initialize it first"
    return _repeats_elements(target.shape, target.strides)


def _paddle_place(tensor: Any) -> object:
    if 0 in tensor.shape:
        return None
    return tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.strides)


def _paddle_copy(target: Any, value: Any) -> None:
    paddle = sys.modules["paddle"]
    with paddle.no_grad():
        if 0 not in target.shape:
            paddle.assign(value._copy_to(target.place, True), target)


_KINDS = (
    _Kind("torch", "Tensor", _torch_obstacle, _torch_place, _torch_equal, _torch_copy),
    _Kind(
        "numpy",
        "ndarray",
        _numpy_obstacle,
        lambda array: (array.ctypes.data, array.shape, array.strides) if array.size else None,
        lambda left, right: left.tobytes() == right.tobytes(),
        lambda target, value: operator.setitem(target, ..., value),
    ),
    _Kind(
        "paddle",
        "Tensor",
        _paddle_obstacle,
        _paddle_place,
        lambda left, right: left.numpy().tobytes() == right.numpy().tobytes(),
        _paddle_copy,
    ),
)


def _kind_of(value: object) -> _Kind | None:
    for kind in _KINDS:
        if isinstance(value, getattr(sys.modules.get(kind.module), kind.type_name, ())):
            return kind
    return None


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _holds_tensors(value: object) -> bool:
    if _is_container(value):
        return any(_holds_tensors(each) for _, each in _items(value))
    return _kind_of(value) is not None or isinstance(value, Pieces)


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def _name(value: object) -> str:
    kind = _KINDS[0] if isinstance(value, Pieces) else _kind_of(value)
    return type(value).__name__ if kind is None else f"{kind.module}.{kind.type_name}"


def _some(keys: list[Any]) -> str:
    more = len(keys) - _KEYS_SHOWN
    return ", ".join(map(repr, keys[:_KEYS_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _check_fit(kind: _Kind, path: str, target: Any, value: Any, shape: Any) -> None:
    if kind.module == "torch" and sys.modules["torch"].nn.parameter.is_lazy(target):
        raise _MismatchError(f"{path} is not initialized: run a forward pass first")
    if tuple(target.shape) != tuple(shape):
        raise _MismatchError(f"{path} has the shape {tuple(target.shape)}, not {tuple(shape)}")
    if target.dtype != value.dtype:
        raise _MismatchError(f"{path} has the dtype {target.dtype}, not {value.dtype}")
    if obstacle := kind.obstacle(target, value):
        raise _MismatchError(f"{path} {obstacle}")


@dataclass
class _Plan:
    writes: list[Callable[[], object]] = field(default_factory=list)
    # By a target's place: its path, and its value.
    written: dict[object, tuple[str, Any]] = field(default_factory=dict)

    def add(self, path: str, target: Any, value: Any) -> None:
        kind = _kind_of(target)
        if kind is not None and kind is _kind_of(value):
            self._add_tensor(kind, path, target, value)
        elif kind is _KINDS[0] and isinstance(value, Pieces):
            for place, part in value.places():
                _check_fit(kind, path, target, part, value.shape)
                self._add_tensor(kind, path, target.detach()[place], part)
        elif isinstance(target, Mapping) and isinstance(value, Mapping):
            if lacking := [key for key in value if key not in target]:
                raise _MismatchError(f"{path} lacks the key {_some(lacking)}")
            if extra := [key for key in target if key not in value]:
                raise _MismatchError(f"{path} has the key {_some(extra)}, which the value lacks")
            self._add_items(path, target, value)
        elif isinstance(target, list | tuple) and isinstance(value, list | tuple):
            if len(target) != len(value):
                raise _MismatchError(f"{path} has {len(target)} items, not {len(value)}")
            self._add_items(path, target, value)
        else:
            raise _MismatchError(f"{path} is a {_name(target)}, not a {_name(value)}")

    def _add_items(self, path: str, target: Any, value: Any) -> None:
        for key, item in _items(value):
            inner = f"{path}[{key!r}]"
            if _holds_tensors(target[key]) or _holds_tensors(item):
                self.add(inner, target[key], item)
            elif isinstance(target, MutableMapping | list):
                self.writes.append(functools.partial(operator.setitem, target, key, item))
            elif target[key] != item:
                raise _MismatchError(f"{inner} differs, and a {_name(target)} cannot be changed")

    def _add_tensor(self, kind: _Kind, path: str, target: Any, value: Any) -> None:
        _check_fit(kind, path, target, value, value.shape)
        place = kind.place(target)
        if place is None or place not in self.written:
            self.written[place] = path, value
            self.writes.append(functools.partial(kind.copy, target, value))
            return
        twin, other = self.written[place]
        if kind.place(other) != kind.place(value) and not kind.equal(other, value):
            raise _MismatchError(f"{path} is tied to {twin}, and their values differ")


def check_target(target: object) -> None:
    if not _is_container(target) and _kind_of(target) is None:
        remedy = (
            "its state_dict()" if hasattr(target, "state_dict") else "tensors, or a dict of them"
        )
        raise TypeError(
            f"into is a {_name(target)}, which cannot be written in place: give {remedy}"
        )


def write(target: object, value: object, what: str) -> None:
    plan = _Plan()
    try:
        plan.add("into", target, value)
    except _MismatchError as mismatch:
        raise ValueError(f"{what} does not fit, so nothing was written: {mismatch}") from None
    done = 0
    try:
        while done < len(plan.writes):
            plan.writes[done]()
            done += 1
    except (KeyboardInterrupt, SystemExit):
        # A signal must not leave a model with the weights of two versions.
        for rest in plan.writes[done:]:
            rest()
        raise
