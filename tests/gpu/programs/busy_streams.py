"""Rank 1 receives a tensor while all of PyTorch's streams wait for the sender's all-reduce."""

import ctypes
import sys

try:
    import torch
except ModuleNotFoundError:
    torch = None
if torch is None or not torch.cuda.is_available():
    print(f"skip: {sys.executable} has no PyTorch that can use this machine's GPUs")
    sys.exit(77)

import rankwire
import rankwire.nccl

FLOAT, SUM, POOLED_STREAMS = 7, 0, 32


def start_sum(comm, value):
    address, one = ctypes.c_void_p(value.data_ptr()), ctypes.c_size_t(1)
    with comm.handle() as pointer:
        nccl = ctypes.CDLL("libnccl.so.2")
        nccl.ncclAllReduce(address, address, one, FLOAT, SUM, ctypes.c_void_p(pointer), None)


def devices_with_a_context(_):
    return [
        each for each in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(each)
    ]


rankwire.init()
comm = rankwire.nccl.Communicator()
torch.cuda.set_device(comm.device)
value = torch.ones(1, device="cuda")
streams = [torch.cuda.Stream() for _ in range(POOLED_STREAMS)]
start_sum(comm, value)  # It makes NCCL's connections.
comm.wait()
if comm.rank == 1:
    start_sum(comm, value)
    for stream in streams:
        stream.wait_stream(torch.cuda.default_stream())
rankwire.barrier()
if comm.rank == 0:
    contexts = rankwire.rpc_sync(1, devices_with_a_context, (value,), timeout=30)
    assert contexts == [1 % torch.cuda.device_count()], contexts
    start_sum(comm, value)
comm.wait()
assert value.item() == 4
comm.close()
rankwire.shutdown()
print("complete")
