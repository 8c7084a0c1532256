"""Arrays and CPU tensors as their memory and a layout, so that no pickle holds a copy of them.

No framework is imported here until one of its objects arrives.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from pickle import PickleBuffer
from typing import Any

from rankwire import _native

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]

# A view keeps its strides by travelling with the gaps between its elements. It is compacted
# instead if that would take more than this many bytes, and more than this many times its own.
_SPAN_BYTES = 1 << 20
_SPAN_RATIO = 4


def _span(
    owner: object, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> tuple[PickleBuffer, int] | None:
    """Returns the memory that holds the elements, and the first one's offset in it.

    Strides are in bytes. Returns None for a view that is better compacted.
    """
    low, high, size = 0, itemsize, itemsize
    for length, stride in zip(shape, strides, strict=True):
        low += min(stride, 0) * (length - 1)
        high += max(stride, 0) * (length - 1)
        size *= length
    if size == 0:
        low = high = 0
    if high - low > max(_SPAN_BYTES, _SPAN_RATIO * size):
        return None
    return PickleBuffer(_native.memory_at(address + low, high - low, owner)), -low


def _reduce_array(array: Any) -> Reduction | None:
    if array.dtype.hasobject or array.itemsize == 0:
        return None
    address = array.__array_interface__["data"][0]
    span = _span(array, address, array.shape, array.strides, array.itemsize)
    if span is None:
        return _reduce_array(array.copy(order="K"))
    return _rebuild_array, (*span, array.dtype, array.shape, array.strides)


def _rebuild_array(
    memory: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    numpy = importlib.import_module("numpy")
    return numpy.ndarray(shape, dtype, memory, offset, strides)


def _reduce_torch(tensor: Any) -> Reduction | None:
    plain = (
        tensor.device.type == "cpu"
        and str(tensor.layout) == "torch.strided"
        and not (tensor.is_quantized or tensor.is_nested or tensor.__dict__)
    )
    if not plain or tensor.numel() == 0:
        return None
    values = tensor.detach().resolve_conj().resolve_neg()
    size = values.element_size()
    strides = [stride * size for stride in values.stride()]
    span = _span(values, values.data_ptr(), values.shape, strides, size)
    if span is None:
        return _reduce_torch(values.clone().requires_grad_(tensor.requires_grad))
    layout = (values.dtype, tuple(values.shape), values.stride(), tensor.requires_grad)
    return _rebuild_torch, (span[0], *layout)


def _rebuild_torch(
    memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides).detach()
    return tensor.requires_grad_(requires_grad)


# The NumPy types through which Paddle adopts memory, where their names differ from its own.
_PADDLE_CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def _reduce_paddle(tensor: Any) -> Reduction | None:
    if tensor.is_sparse():  # Paddle 3.3 crashes if it is asked to pickle one.
        raise TypeError("a sparse paddle.Tensor needs to_dense() first")
    if not tensor.is_dense() or tensor.is_dist():
        return None
    shape, dtype = tensor.shape, str(tensor.dtype).removeprefix("paddle.")
    if 0 in shape:
        return _rebuild_empty_paddle, (dtype, shape, tensor.stop_gradient)
    if not (tensor._is_initialized() and tensor.place.is_cpu_place()):
        return None
    values = tensor.detach()
    strides = [stride * values.element_size() for stride in values.strides]
    span = _span(values, values.data_ptr(), shape, strides, values.element_size())
    if span is None:
        values = values.contiguous()
        values.stop_gradient = tensor.stop_gradient
        return _reduce_paddle(values)
    return _rebuild_paddle, (*span, dtype, shape, values.strides, tensor.stop_gradient)


def _rebuild_paddle(
    memory: Any, offset: int, dtype: str, shape: list[int], strides: list[int], stop_gradient: bool
) -> Any:
    numpy, paddle = importlib.import_module("numpy"), importlib.import_module("paddle")
    elements = numpy.frombuffer(memory, _PADDLE_CARRIERS.get(dtype, dtype))
    tensor = paddle.Tensor(value=elements, place=paddle.CPUPlace(), zero_copy=True)
    if tensor.dtype != getattr(paddle, dtype):
        tensor = tensor.view(dtype)
    tensor = tensor.as_strided(shape, strides, offset)
    tensor.stop_gradient = stop_gradient
    return tensor


def _rebuild_empty_paddle(dtype: str, shape: list[int], stop_gradient: bool) -> Any:
    tensor = importlib.import_module("paddle").empty(shape, dtype)
    tensor.stop_gradient = stop_gradient
    return tensor


def _reduce_paddle_parameter(parameter: Any) -> Reduction:
    """Unlike PyTorch's, Paddle's parameters have no way of pickling themselves."""
    settings = {key: value for key, value in vars(parameter).items() if not key.startswith("_")}
    settings.update(name=parameter.name, trainable=parameter.trainable)
    return _rebuild_paddle_parameter, (type(parameter), parameter.detach(), settings)


def _rebuild_paddle_parameter(kind: Any, values: Any, settings: dict[str, Any]) -> Any:
    return kind.from_tensor(values, **settings)


# By the module and the name of the exact type. A subclass keeps its own way of pickling.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Reduction | None]] = {
    ("numpy", "ndarray"): _reduce_array,
    ("torch", "Tensor"): _reduce_torch,
    ("paddle", "Tensor"): _reduce_paddle,
    ("paddle.base.framework", "EagerParamBase"): _reduce_paddle_parameter,
}


def reduce(value: object) -> Reduction | None:
    """Returns None for a value that should be pickled in the ordinary way."""
    kind = type(value)
    reducer = _REDUCERS.get((kind.__module__, kind.__name__))
    return None if reducer is None else reducer(value)
