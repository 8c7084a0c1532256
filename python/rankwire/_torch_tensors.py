"""PyTorch's tensors and storages as their memory and a layout.

Every kind is sent as dense tensors and storages. Each arrives as an ordinary tensor: a leaf with
a resizable storage, whatever mode the receiving thread is in. PyTorch is imported with the first.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any

from rankwire import _cuda, _native
from rankwire._lending import lend

if TYPE_CHECKING:
    from typing_extensions import Buffer

_Sizes = tuple[int, ...]

# What arrays.c reads of a tensor, in this order.
tensor_fields = operator.attrgetter(
    *("layout", "is_cpu", "is_quantized", "dtype", "itemsize", "shape", "requires_grad", "__dict__")
)

# Parts of CUDA storages that are being pickled, by address and size. Tensors that span the same
# part get the same object, which a pickle holds once.
_device_parts: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    bases = {(each.__module__, each.__name__) for each in kind.__mro__}
    if ("torch.storage", "UntypedStorage") in bases:
        return _reduce_storage
    if ("torch.storage", "TypedStorage") in bases:
        return _reduce_typed_storage
    if ("torch", "Tensor") not in bases:
        return None
    torch = sys.modules["torch"]
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        return _reduce_subclass
    return _dense_reducer(is_parameter=kind is torch.nn.Parameter)


def _dense_reducer(*, is_parameter: bool) -> Callable[[Any], Any]:
    torch = sys.modules["torch"]
    flags_of = torch._C._get_tensor_metadata
    return functools.partial(_native.reduce_tensor, torch.strided, flags_of, is_parameter)


def _storage_references(tensor: Any) -> int:
    return sys.getrefcount(tensor.untyped_storage())


@functools.cache
def _references_to_new_storage() -> int:
    return _storage_references(_in_default_modes(sys.modules["torch"].empty, 1))


def owns_memory(value: Any) -> bool:
    """Returns whether this is a dense CPU tensor, through which alone its memory can be reached."""
    if (type(value).__module__, type(value).__name__) != ("torch", "Tensor"):
        return False
    if not value.is_cpu or value.is_nested or value.is_quantized or vars(value):
        return False
    storage = value.untyped_storage()
    # The storage's users are the tensor and its own Python object.
    users = value._use_count(), sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    # Memory that PyTorch has borrowed, or has given to NumPy, is not resizable.
    alone = users == (1, 2) and storage.resizable() and not storage.is_shared()
    del storage
    return alone and _storage_references(value) == _references_to_new_storage()


def reduce_other(tensor: Any) -> tuple[Any, ...]:
    """For a tensor or a parameter that the extension does not pickle."""
    import torch

    values = tensor.detach()
    if values.is_nested or values.is_quantized or not (values.is_cpu or values.is_cuda):
        rebuild, args = values.__reduce_ex__(5)
    elif values.layout is torch.strided:
        rebuild, args = _reduce_strided(values)
    else:
        rebuild, args = _reduce_sparse(values)
    flags = torch._C._get_tensor_metadata(values) if rebuild is _view else {}
    finish = flags, type(tensor) is torch.nn.Parameter, tensor.requires_grad
    state = vars(tensor) or None
    return _rebuild_other, (rebuild, args, *finish), state, None, None, set_attributes


def _reduce_strided(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:

    _, size, thin = _native.span(tuple(tensor.shape), tensor.stride(), tensor.itemsize)
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if size and start + size > storage.nbytes():
        raise ValueError("a tensor's storage has been freed or cut short")
    if thin:
        return _same, (tensor.clone(),)
    if 2 * size < storage.nbytes():
        part = storage[start : start + size] if size else storage.new()
        storage, start = _device_parts.setdefault((part.data_ptr(), size), part), 0
    return _view, (storage, start, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _same(value: Any) -> Any:
    return value


def _reduce_sparse(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """PyTorch's own way adds each that arrives to a list, which only ``torch.load`` empties."""
    import torch

    if tensor.is_sparse:
        parts = tensor._indices(), tensor._values()
        return _rebuild_sparse, (None, parts, tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout in {torch.sparse_csr, torch.sparse_bsr}:
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in {torch.sparse_csc, torch.sparse_bsc}:
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return _rebuild_mkldnn, (tensor.to_dense(),)
    return _rebuild_sparse, (tensor.layout, (*indices, tensor.values()), tuple(tensor.shape), None)


def _rebuild_sparse(
    compressed: Any, parts: tuple[Any, ...], shape: tuple[int, ...], coalesced: bool | None
) -> Any:
    import torch

    options = {"device": parts[-1].device, "check_invariants": False}
    if compressed is None:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=compressed, **options)


def _rebuild_mkldnn(dense: Any) -> Any:
    return dense.to_mkldnn()


def _reduce_subclass(tensor: Any) -> Any:
    import torch

    kind = type(tensor)
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not wraps and kind.__reduce_ex__ is torch.Tensor.__reduce_ex__:
        with torch._C.DisableTorchFunctionSubclass():
            rebuild, args, *_ = _dense_reducer(is_parameter=False)(tensor)
        state, set_state = torch._utils._get_obj_state(tensor) or None, torch._utils._set_obj_state
        return _in_default_modes, (_as_subclass, kind, rebuild, args), state, None, None, set_state
    # A subclass with its own way of pickling keeps it. That usually yields tensors or storages.
    rebuild, args, *rest = tensor.__reduce_ex__(5)
    return _in_default_modes, (rebuild, *args), *rest


def _as_subclass(kind: type, rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    plain = rebuild(*args)
    return sys.modules["torch"].Tensor._make_subclass(kind, plain, plain.requires_grad)


def _reduce_typed_storage(storage: Any) -> Any:
    return _rebuild_typed_storage, (storage._untyped_storage, storage.dtype)


def _rebuild_typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _reduce_storage(storage: Any) -> Any:
    import torch

    if storage.device.type == "cpu":
        return _rebuild_storage, (PickleBuffer(_native.memory_in(storage, 0, storage.nbytes())),)
    if storage.device.type != "cuda":
        return NotImplemented
    stream = torch.cuda.current_stream(storage.device).cuda_stream
    copy = _cuda.download(storage.data_ptr(), storage.nbytes(), stream)
    return _in_default_modes, (_rebuild_cuda_storage, lend(PickleBuffer(copy)))


def _in_default_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it as a new thread would: with gradients on, and no mode such as a default device."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    with contextlib.ExitStack() as modes:
        while torch._C._len_torch_function_stack():
            modes.enter_context(torch.overrides._pop_mode_temporarily())
        if torch._C._len_torch_dispatch_stack():
            modes.enter_context(_disable_current_modes())
        modes.enter_context(torch.inference_mode(False))
        return function(*args)


@functools.cache
def _knows_storage_layout() -> bool:
    storage = sys.modules["torch"].UntypedStorage(7, device="cpu")
    return _native.knows_storage(storage._cdata, storage.data_ptr(), 7)


def _fill(storage: Any, memory: Any) -> Any:
    """Gives a new storage of the same size this memory, in place of its own. It stays resizable."""
    if len(memory) and _knows_storage_layout():
        _native.fill_storage(storage._cdata, memory)
    elif len(memory):
        torch = sys.modules["torch"]
        storage.copy_(torch.frombuffer(memory, dtype=torch.uint8).untyped_storage())
    return storage


def new_storage(memory: Any) -> Any:
    import torch

    return _fill(torch.UntypedStorage(len(memory), device="cpu"), memory)


def _rebuild_cuda_storage(memory: Any) -> Any:
    return new_storage(memory) if _cuda.stays_on_host.get() else _cuda.torch_storage(memory)


class SharedMemory:
    """A segment that several tensors lie in. PyTorch's get one storage."""

    def __init__(self, memory: Buffer) -> None:
        self.memory = _native.lasting_memory(memory)
        self.address = _native.address_of(self.memory)

    def part(self, offset: int, size: int) -> _native.Memory:
        return _native.memory_at(self.address + offset, size, self if size else None)

    @functools.cached_property
    def storage(self) -> Any:
        return new_storage(self.memory)


def _rebuild_storage(memory: Any) -> Any:
    shared = getattr(memory, "owner", None)
    if isinstance(shared, SharedMemory) and len(shared.memory) == len(memory):
        return _in_default_modes(lambda: shared.storage)
    return _in_default_modes(new_storage, memory)


def _view(storage: Any, start: int, dtype: Any, shape: _Sizes, strides: _Sizes) -> Any:
    """Returns a tensor that begins at the byte `start`."""
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, start // dtype.itemsize, shape, strides)


def _finish(tensor: Any, flags: dict[str, bool], is_parameter: bool, requires_grad: bool) -> Any:
    """`flags` mark a conjugation or a negation that has not been carried out."""
    if flags:
        sys.modules["torch"]._C._set_tensor_metadata(tensor, flags)
    if is_parameter:
        return sys.modules["torch"].nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


@functools.cache
def _look_up(dtype_name: str) -> tuple[Any, Any, Any]:
    """Returns PyTorch, the dtype and the CPU."""
    import torch

    return torch, getattr(torch, dtype_name.removeprefix("torch.")), torch.device("cpu")


def rebuild_dense(
    memory: Any, dtype_name: str, shape: _Sizes, strides: _Sizes, *finish: Any
) -> Any:
    torch, dtype, cpu = _look_up(dtype_name)
    if (
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    ):
        return _in_default_modes(rebuild_dense, memory, dtype_name, shape, strides, *finish)
    shared = getattr(memory, "owner", None)
    if type(shared) is SharedMemory and _native.address_of(memory) % dtype.itemsize == 0:
        start = _native.address_of(memory) - shared.address
        tensor = _view(shared.storage, start, dtype, shape, strides)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=cpu)
        _fill(tensor.untyped_storage(), memory)
    return _finish(tensor, *finish)


def _rebuild_other(rebuild: Callable[..., Any], args: tuple[Any, ...], *finish: Any) -> Any:
    return _in_default_modes(lambda: _finish(rebuild(*args), *finish))


def set_attributes(tensor: object, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
