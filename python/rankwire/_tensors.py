"""Which objects travel as their memory and a layout, so that no pickle holds a copy of them.

python/native/arrays.c pickles the common kinds. No framework is imported until one of its objects
arrives.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

from rankwire import _native, _paddle_tensors, _torch_tensors

Reduction = tuple[Callable[..., Any], tuple[Any, ...], *tuple[Any, ...]]

_import = functools.cache(importlib.import_module)
_nbytes = operator.attrgetter("nbytes")
# Fewer bytes are about as quick to copy as to check for other referrers.
_WORTH_CHECKING = 256 * 1024

# What arrays.c reads of an array, in this order.
array_fields = operator.attrgetter(
    *("dtype.hasobject", "dtype.isbuiltin", "dtype.char", "dtype", "itemsize", "shape", "strides")
)


def rebuild_array(
    memory: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    return _import("numpy").ndarray(shape, dtype, memory, offset, strides)


def own_memory(values: list[Any]) -> bool:
    """Returns whether these are large arrays or tensors, and alone have their memory.

    The extension has found that nothing else refers to the objects themselves.
    """
    return sum(map(_nbytes, values)) > _WORTH_CHECKING and all(map(_owns_memory, values))


def _owns_memory(value: Any) -> bool:
    if weakref.getweakrefcount(value):
        return False
    if (type(value).__module__, type(value).__name__) != ("numpy", "ndarray"):
        return _torch_tensors.owns_memory(value)
    if value.dtype.hasobject or value.base is None:
        return value.flags.owndata and not value.dtype.hasobject
    # The references are the array's, and that of this argument.
    if sys.getrefcount(value.base) > 2:
        return False
    base = value.base
    return base.owner is None if type(base) is _native.Memory else _owns_memory(base)


# By the module and the name of the exact type. A subclass keeps its own way of pickling.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("collections", "OrderedDict"): _native.reduce_ordered_dict,
    ("numpy", "ndarray"): _native.reduce_array,
    ("paddle", "Tensor"): _paddle_tensors.reduce,
    ("paddle.base.framework", "EagerParamBase"): _paddle_tensors.reduce_parameter,
}


# The cache is written in C, so no bytecode runs for a type that it knows. It keeps no type alive.
@functools.lru_cache(maxsize=4096)
def reducer_for(reference: weakref.ref[Any]) -> Callable[[Any], Any] | None:
    """Returns what reduces objects of a type, or None to have them pickled in the ordinary way."""
    kind: Any = reference()
    found = _REDUCERS.get((kind.__module__, kind.__name__))
    if found is None and kind not in copyreg.dispatch_table:
        return _torch_tensors.reducer_for(kind)
    return found
