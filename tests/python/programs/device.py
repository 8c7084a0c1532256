"""The doubles of the CUDA driver and NCCL, called as a user would call the real ones."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")

FLOAT, SUM, IN_PROGRESS = 7, 0, 7


def create(function, *arguments):
    made = c_void_p()
    assert function(byref(made), *arguments) == 0
    return made


class Device:
    """Becomes this thread's current device. It has a stream, as PyTorch's streams do."""

    def __init__(self, ordinal):
        assert cuda.cuInit(0) == 0
        assert cuda.cuCtxSetCurrent(create(cuda.cuDevicePrimaryCtxRetain, ordinal)) == 0
        self.cuda_stream = create(cuda.cuStreamCreate, 1).value


def put_nothing(size):
    return create(cuda.cuMemAlloc_v2, c_size_t(size)) if size else c_void_p()


def put(data):
    address = put_nothing(len(data))
    assert cuda.cuMemcpyHtoD_v2(address, data, c_size_t(len(data))) == 0
    return address


def put_later(address, data, stream):
    pinned = create(cuda.cuMemHostAlloc, c_size_t(len(data)), 0)
    ctypes.memmove(pinned, data, len(data))
    assert cuda.cuMemcpyHtoDAsync_v2(address, pinned, c_size_t(len(data)), c_void_p(stream)) == 0


@ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p)
def _never_done(_):
    return False


def block_for_ever(stream):
    """Queues what behaves as a collective that waits for a member."""
    cuda.cuda_double_enqueue(c_void_p(stream), _never_done, None)


def get(address, size):
    data = ctypes.create_string_buffer(size)
    assert cuda.cuMemcpyDtoH_v2(data, address, c_size_t(size)) == 0
    return data.raw


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("created", "revoked", "aborted", "destroyed")]


def made_and_freed():
    nccl.nccl_double_count.restype = Counts
    counts = nccl.nccl_double_count()
    return counts.created, counts.aborted + counts.destroyed
