"""Paddle's tensors as their memory and a layout. Paddle is imported when the first arrives."""

from __future__ import annotations

import functools
import importlib
from contextlib import AbstractContextManager, nullcontext
from pickle import PickleBuffer
from typing import Any

from rankwire import _cuda, _native
from rankwire._lending import lend

_import = functools.cache(importlib.import_module)

# The NumPy types through which Paddle adopts memory, where their names differ from its own.
_NUMPY_TYPES = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def reduce(tensor: Any) -> Any:
    if tensor.is_sparse():  # Paddle 3.3 crashes if it is asked to pickle one.
        raise TypeError("a sparse paddle.Tensor needs to_dense() first")
    if not tensor.is_dense() or tensor.is_dist():
        return NotImplemented
    shape, dtype = tensor.shape, str(tensor.dtype).removeprefix("paddle.")
    place = tensor.place
    if 0 in shape:
        return _rebuild_empty_paddle, (dtype, shape, tensor.stop_gradient, place.is_gpu_place())
    if not (tensor._is_initialized() and (place.is_cpu_place() or place.is_gpu_place())):
        return NotImplemented
    values = tensor.detach()
    start, size, thin = _native.span(tuple(shape), tuple(values.strides), values.element_size())
    if thin:
        values = values.contiguous()
        values.stop_gradient = tensor.stop_gradient
        return reduce(values)
    address, layout = (
        values.data_ptr() + start,
        (dtype, shape, values.strides, tensor.stop_gradient),
    )
    if place.is_cpu_place():
        memory = PickleBuffer(_native.memory_at(address, size, values))
        return _rebuild_paddle, (memory, -start, *layout)
    copy = _cuda.download(address, size, _paddle_stream(place.gpu_device_id()))
    return _rebuild_cuda_paddle, (lend(PickleBuffer(copy)), -start, *layout)


def _paddle_stream(device: int) -> int:
    paddle = _import("paddle")
    return int(paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream)


def _allocate_paddle(dtype: str, shape: list[int], device: int | None) -> Any:
    """paddle.empty takes no place, and to change the default one would affect other threads."""
    paddle = _import("paddle")
    place = paddle.CPUPlace() if device is None else paddle.CUDAPlace(device)
    return paddle._C_ops.empty(shape, getattr(paddle, dtype), place)


def _paddle_device() -> AbstractContextManager[int]:
    paddle = _import("paddle")
    return _cuda.receiving_device("Paddle", paddle.is_compiled_with_cuda())


def _rebuild_paddle(
    memory: Any, offset: int, dtype: str, shape: list[int], strides: list[int], stop_gradient: bool
) -> Any:
    numpy, paddle = _import("numpy"), _import("paddle")
    elements = numpy.frombuffer(memory, _NUMPY_TYPES.get(dtype, dtype))
    tensor = paddle.Tensor(value=elements, place=paddle.CPUPlace(), zero_copy=True)
    if tensor.dtype != getattr(paddle, dtype):
        tensor = tensor.view(dtype)
    tensor = tensor.as_strided(shape, strides, offset)
    tensor.stop_gradient = stop_gradient
    return tensor


def _rebuild_cuda_paddle(
    memory: Any, offset: int, dtype: str, shape: list[int], strides: list[int], stop_gradient: bool
) -> Any:
    if _cuda.stays_on_host.get():
        return _rebuild_paddle(memory, offset, dtype, shape, strides, stop_gradient)
    length = 1 + sum(abs(step) * (count - 1) for count, step in zip(shape, strides, strict=True))
    with _paddle_device() as device:
        elements = _allocate_paddle(dtype, [length], device)
        _cuda.upload(memory, elements.data_ptr(), _paddle_stream(device))
    tensor = elements.as_strided(shape, strides, offset)
    tensor.stop_gradient = stop_gradient
    return tensor


def _rebuild_empty_paddle(dtype: str, shape: list[int], stop_gradient: bool, cuda: bool) -> Any:
    on_device = cuda and not _cuda.stays_on_host.get()
    with _paddle_device() if on_device else nullcontext() as device:
        tensor = _allocate_paddle(dtype, shape, device)
    tensor.stop_gradient = stop_gradient
    return tensor


def reduce_parameter(parameter: Any) -> Any:
    """Unlike PyTorch's, Paddle's parameters have no way of pickling themselves."""
    settings = {key: value for key, value in vars(parameter).items() if not key.startswith("_")}
    settings.update(name=parameter.name, trainable=parameter.trainable)
    return _rebuild_paddle_parameter, (type(parameter), parameter.detach(), settings)


def _rebuild_paddle_parameter(kind: Any, values: Any, settings: dict[str, Any]) -> Any:
    return kind.from_tensor(values, **settings)
