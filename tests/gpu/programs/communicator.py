"""All-reduces through a Communicator's handle, loses the last rank, and all-reduces again."""

import ctypes
import os
import signal
import unittest

import rankwire
import rankwire.nccl

FLOAT, SUM, IN_PROGRESS = 7, 0, 7
cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")


def allocate_float():
    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    memory = ctypes.c_void_p()
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    assert cuda.cuDeviceGet(ctypes.byref(device), rankwire.me().rank % count.value) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(4)) == 0
    return memory


def add_up(comm, memory):
    value, one, size = ctypes.c_float(rankwire.me().rank + 1), *map(ctypes.c_size_t, (1, 4))
    assert cuda.cuMemcpyHtoD_v2(memory, ctypes.byref(value), size) == 0
    with comm.handle() as pointer:
        result = nccl.ncclAllReduce(memory, memory, one, FLOAT, SUM, ctypes.c_void_p(pointer), None)
    comm.wait(0)
    assert result in (0, IN_PROGRESS), result
    assert cuda.cuMemcpyDtoH_v2(ctypes.byref(value), memory, size) == 0
    return value.value


rankwire.init()
comm = rankwire.nccl.Communicator()
memory = allocate_float()
assert add_up(comm, memory) == 1 + 2 + 3
rankwire.barrier()
if rankwire.me().rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
with unittest.TestCase().assertRaises(rankwire.WorkerLost) as lost:
    add_up(comm, memory)
assert list(lost.exception.ranks) == [2]
rankwire.regroup()
comm.renew()
assert add_up(comm, memory) == 1 + 2
comm.check()
comm.close()
rankwire.shutdown()
print("complete")
