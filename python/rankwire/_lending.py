"""Sending arrays without the copy that protects them from later changes."""

from __future__ import annotations

import contextvars
from pickle import PickleBuffer
from typing import Any, TypeVar, cast

T = TypeVar("T")

# The extension takes the out-of-band buffers between these two to be lent.
BEGIN, END = bytearray(), bytearray()

# True in the function of `remote`, whose result is kept as it is, and not sent.
result_stays: contextvars.ContextVar[bool] = contextvars.ContextVar("result_stays", default=False)


class _Lent:
    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (PickleBuffer(BEGIN), self._value, PickleBuffer(END))


def _unwrap(_begin: object, value: T, _end: object) -> T:
    return value


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, _Lent) else value


def lend(value: T) -> T:
    """Wraps an argument or a result, so that its arrays and tensors are read from where they lie.

    The other end receives `value` itself. This saves a copy between hosts, for memory that stays as
    it is: an argument's until the call completes, and a result's for as long as it exists.
    """
    return value if result_stays.get() else cast(T, _Lent(value))
