"""A test double of what `rankwire._cuda` uses of PyTorch, over the double of the CUDA driver.

It follows torch/cuda/__init__.py and c10/cuda/CUDAFunctions.cpp on CUDA 12 and later, where to
select a device makes its context.
"""

import contextlib
import itertools
import sys
import threading
from ctypes import byref, c_int, c_uint
from types import SimpleNamespace

import device as driver

POOL_SIZE = 32


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_thread, _pools = _Thread(), {}


def has_context(ordinal):
    active = c_int()
    assert driver.cuda.cuDevicePrimaryCtxGetState(ordinal, byref(c_uint()), byref(active)) == 0
    return bool(active.value)


def set_device(ordinal):
    context = driver.create(driver.cuda.cuDevicePrimaryCtxRetain, ordinal)
    assert driver.cuda.cuCtxSetCurrent(context) == 0
    _thread.device = ordinal


@contextlib.contextmanager
def device(ordinal):
    previous = _thread.device
    set_device(ordinal)
    yield
    _thread.device = previous


def external_stream(address, ordinal):
    return SimpleNamespace(cuda_stream=address, device=ordinal)


def pooled_stream(ordinal):
    if ordinal not in _pools:
        _pools[ordinal] = itertools.cycle([driver.Device(ordinal) for _ in range(POOL_SIZE)])
    return external_stream(next(_pools[ordinal]).cuda_stream, ordinal)


def current_stream(ordinal):
    return _thread.streams.get(ordinal, external_stream(0, ordinal))


def set_stream(chosen):
    set_device(chosen.device)
    _thread.streams[chosen.device] = chosen


@contextlib.contextmanager
def stream(chosen):
    previous = current_stream(chosen.device), current_stream(_thread.device)
    set_stream(chosen)
    yield
    for each in previous:
        set_stream(each)


class Block:
    """A tensor of bytes and its storage. `streams` are those that the allocator knows to use it."""

    def __init__(self, size, dtype, device):
        self.size, self.device = size, int(device.removeprefix("cuda:"))
        self.streams = [current_stream(self.device).cuda_stream]
        self.address = driver.put_nothing(size)

    def data_ptr(self):
        return self.address.value or 0

    def record_stream(self, user):
        self.streams.append(user.cuda_stream)

    def untyped_storage(self):
        return self


def install(*, built_with_cuda=True):
    sys.modules["torch"] = SimpleNamespace(
        uint8="uint8",
        empty=Block,
        backends=SimpleNamespace(cuda=SimpleNamespace(is_built=lambda: built_with_cuda)),
        cuda=SimpleNamespace(
            device=device,
            stream=stream,
            current_stream=current_stream,
            Stream=pooled_stream,
            ExternalStream=external_stream,
        ),
    )
