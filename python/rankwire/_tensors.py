"""Arrays and tensors as their memory and a layout, so that no pickle holds a copy of them.

No framework is imported here until one of its objects arrives.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pickle import PickleBuffer
from typing import Any

from rankwire import _cuda, _native

Reduction = tuple[Callable[..., Any], tuple[Any, ...], *tuple[Any, ...]]

# A view keeps its strides by travelling with the gaps between its elements. It is compacted
# instead if that would take more than this many bytes, and more than this many times its own.
_SPAN_BYTES = 1 << 20
_SPAN_RATIO = 4

_import = functools.cache(importlib.import_module)


def _span(
    owner: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    *,
    stream: int | None = None,
) -> tuple[PickleBuffer, int] | None:
    """Returns the memory that holds the elements, and the first one's offset in it.

    Strides are in bytes. Device memory has a `stream`, and is copied. Returns None for a view that
    is better compacted.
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
    if stream is not None:
        return PickleBuffer(_cuda.download(address + low, high - low, stream)), -low
    return PickleBuffer(_native.memory_at(address + low, high - low, owner)), -low


def _reduce_array(array: Any) -> Reduction | None:
    dtype = array.dtype
    if dtype.hasobject or dtype.itemsize == 0:
        return None
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        dtype = dtype.str  # A dtype takes longer to pickle than all the rest.
        if array.flags.carray and array.size > 0:
            return _rebuild_array, (PickleBuffer(array), 0, dtype, array.shape, array.strides)
    address = array.__array_interface__["data"][0]
    span = _span(array, address, array.shape, array.strides, array.itemsize)
    if span is None:
        return _reduce_array(array.copy(order="K"))
    return _rebuild_array, (*span, dtype, array.shape, array.strides)


def _rebuild_array(
    memory: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    numpy = _import("numpy")
    return numpy.ndarray(shape, dtype, memory, offset, strides)


def _reduce_torch(tensor: Any) -> Reduction | None:
    torch = _import("torch")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    # PyTorch's own pickling would put a CUDA tensor on the sender's ordinal.
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
    elif tensor.is_cpu and tensor.numel() > 0 and not tensor.__dict__:
        stream = None
    else:
        return None
    values = tensor.detach()
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    span: tuple[PickleBuffer, int] | None
    if stream is None and values.is_contiguous():
        span = PickleBuffer(_native.memory_at(values.data_ptr(), values.nbytes, values)), 0
    else:
        size = values.element_size()
        strides = [stride * size for stride in values.stride()]
        span = _span(values, values.data_ptr(), values.shape, strides, size, stream=stream)
    if span is None:
        values = values.clone().requires_grad_(tensor.requires_grad)
        vars(values).update(vars(tensor))
        return _reduce_torch(values)
    layout = (_torch_name(values.dtype), tuple(values.shape), values.stride(), tensor.requires_grad)
    if stream is None:
        return _rebuild_torch, (span[0], *layout)
    # As state, since an attribute may refer to the tensor.
    return _rebuild_cuda_torch, (span[0], *layout), vars(tensor) or None, None, None, _set_vars


@functools.cache
def _torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _set_vars(tensor: object, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _rebuild_torch(
    memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    torch = _import("torch")
    tensor = torch.frombuffer(memory, dtype=getattr(torch, dtype))
    if strides != (1,):
        tensor = tensor.as_strided(shape, strides).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_cuda_torch(
    memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    torch = _import("torch")
    with _cuda.arrival("PyTorch", torch.backends.cuda.is_built()) as device:
        # The current stream may hold a collective that is waiting for the sender.
        aside = torch.cuda.Stream(device)
        with torch.cuda.stream(aside):
            kind = getattr(torch, dtype)
            tensor = torch.empty_strided(shape, strides, dtype=kind, device=f"cuda:{device}")
        _cuda.upload(memory, tensor.data_ptr(), aside.cuda_stream)
        tensor.record_stream(torch.cuda.current_stream(device))
    return tensor.requires_grad_(requires_grad)


# The NumPy types through which Paddle adopts memory, where their names differ from its own.
_PADDLE_CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def _reduce_paddle(tensor: Any) -> Reduction | None:
    if tensor.is_sparse():  # Paddle 3.3 crashes if it is asked to pickle one.
        raise TypeError("a sparse paddle.Tensor needs to_dense() first")
    if not tensor.is_dense() or tensor.is_dist():
        return None
    shape, dtype = tensor.shape, str(tensor.dtype).removeprefix("paddle.")
    place = tensor.place
    if 0 in shape:
        return _rebuild_empty_paddle, (dtype, shape, tensor.stop_gradient, place.is_gpu_place())
    if not (tensor._is_initialized() and (place.is_cpu_place() or place.is_gpu_place())):
        return None
    stream = _paddle_stream(place.gpu_device_id()) if place.is_gpu_place() else None
    values = tensor.detach()
    strides = [stride * values.element_size() for stride in values.strides]
    span = _span(values, values.data_ptr(), shape, strides, values.element_size(), stream=stream)
    if span is None:
        values = values.contiguous()
        values.stop_gradient = tensor.stop_gradient
        return _reduce_paddle(values)
    rebuild = _rebuild_paddle if stream is None else _rebuild_cuda_paddle
    return rebuild, (*span, dtype, shape, values.strides, tensor.stop_gradient)


def _paddle_stream(device: int) -> int:
    paddle = _import("paddle")
    return int(paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream)


def _allocate_paddle(dtype: str, shape: list[int], device: int | None) -> Any:
    """paddle.empty takes no place, and to change the default one would affect other threads."""
    paddle = _import("paddle")
    place = paddle.CPUPlace() if device is None else paddle.CUDAPlace(device)
    return paddle._C_ops.empty(shape, getattr(paddle, dtype), place)


def _paddle_arrival() -> AbstractContextManager[int]:
    paddle = _import("paddle")
    return _cuda.arrival("Paddle", paddle.is_compiled_with_cuda())


def _rebuild_paddle(
    memory: Any, offset: int, dtype: str, shape: list[int], strides: list[int], stop_gradient: bool
) -> Any:
    numpy, paddle = _import("numpy"), _import("paddle")
    elements = numpy.frombuffer(memory, _PADDLE_CARRIERS.get(dtype, dtype))
    tensor = paddle.Tensor(value=elements, place=paddle.CPUPlace(), zero_copy=True)
    if tensor.dtype != getattr(paddle, dtype):
        tensor = tensor.view(dtype)
    tensor = tensor.as_strided(shape, strides, offset)
    tensor.stop_gradient = stop_gradient
    return tensor


def _rebuild_cuda_paddle(
    memory: Any, offset: int, dtype: str, shape: list[int], strides: list[int], stop_gradient: bool
) -> Any:
    length = 1 + sum(abs(step) * (count - 1) for count, step in zip(shape, strides, strict=True))
    with _paddle_arrival() as device:
        elements = _allocate_paddle(dtype, [length], device)
        _cuda.upload(memory, elements.data_ptr(), _paddle_stream(device))
    tensor = elements.as_strided(shape, strides, offset)
    tensor.stop_gradient = stop_gradient
    return tensor


def _rebuild_empty_paddle(dtype: str, shape: list[int], stop_gradient: bool, cuda: bool) -> Any:
    with _paddle_arrival() if cuda else nullcontext() as device:
        tensor = _allocate_paddle(dtype, shape, device)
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
