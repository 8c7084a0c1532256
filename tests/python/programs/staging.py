"""Sends device memory through the layer that the frameworks' tensors use."""

import os
import random
from ctypes import c_void_p, string_at
from pickle import PickleBuffer

import torch_cuda_double as torch_cuda
from device import Device, block_for_ever, cuda, get, put, put_later
from scenario import RANK, echo, main, raises

import rankwire
from rankwire import _cuda, rpc_sync


class Block:
    """Device memory, which pickles as a CUDA tensor does."""

    def __init__(self, data, ordinal):
        self.stream, self.ordinal = Device(ordinal).cuda_stream, ordinal
        self.address, self.size = put(data) if data else c_void_p(0), len(data)

    def read(self):
        Device(self.ordinal)
        return self.ordinal, get(self.address, self.size) if self.size else b""

    def __reduce__(self):
        memory = _cuda.download(self.address.value, self.size, self.stream)
        return rebuild, (PickleBuffer(memory),)


def rebuild(memory):
    with _cuda.receiving_device("Block", True) as ordinal:
        block = Block(bytes(len(memory)), ordinal)
        # As PyTorch does, it gives the default stream, on a thread with no current device.
        assert cuda.cuCtxSetCurrent(None) == 0
        _cuda.upload(memory, block.address.value, 0)
    return block


def round_trip():
    with raises(rankwire.ConfigError, "cuda_device is 'cuda:1'"):
        rankwire.init(cuda_device="cuda:1")
    rankwire.init(local_rank=1, cuda_device=0 if RANK == 0 else None)
    for size in [0, 5, 3_000_001]:
        data = random.Random(size).randbytes(size)
        block = Block(data, RANK)
        assert rpc_sync(1 - RANK, Block.read, (block,)) == (1 - RANK, data)
        assert rpc_sync(1 - RANK, echo, ({"in": [block]},))["in"][0].read() == (RANK, data)
    block = Block(bytes(8), 1)
    put_later(block.address, bytes([RANK + 1] * 8), block.stream)
    gathered = [each.read() for each in rankwire.all_gather(block)]
    assert gathered == [(RANK, b"\1" * 8), (RANK, b"\2" * 8)]
    rankwire.publish(f"from {RANK}", Block(data, RANK))
    assert rankwire.fetch(f"from {1 - RANK}")[1].read() == (RANK, data)
    rankwire.shutdown()


def receive_storage(data):
    storage = _cuda.torch_storage(data)
    assert torch_cuda.current_stream(storage.device).cuda_stream == 0
    assert storage.streams[0] != 0 and storage.streams[1:] == [0]
    cuda.cuda_double_memory.restype = c_void_p
    held = cuda.cuda_double_memory(storage.address, c_void_p(storage.size))
    return storage.device, string_at(held, storage.size)


def storage_beside_collectives():
    """Every stream of PyTorch's is stuck, and the handler's thread has never selected a device."""
    torch_cuda.install()
    rankwire.init(local_rank=1)
    for _ in range(torch_cuda.POOL_SIZE):
        block_for_ever(torch_cuda.pooled_stream(1).cuda_stream)
    block_for_ever(0)
    for size in [0, 5, 9_000_001]:
        data = random.Random(size).randbytes(size)
        assert rpc_sync(0, receive_storage, (data,)) == (1, data)
    assert [torch_cuda.has_context(ordinal) for ordinal in (0, 1)] == [False, True]
    torch_cuda.install(built_with_cuda=False)
    with raises(rankwire.ConfigError, r"\.cpu\(\): its PyTorch was built without CUDA"):
        _cuda.torch_storage(b"")
    rankwire.shutdown()


def no_gpu():
    os.environ["CUDA_DOUBLE_DEVICES"] = "0" if RANK == 1 else "1"
    rankwire.init()
    advice = r'"worker1" cannot receive a CUDA tensor.*\.cpu\(\): there is no CUDA device'
    with raises(rankwire.ConfigError, advice):
        if RANK == 0:
            rpc_sync(1, echo, (Block(b"argument", 0),))
        else:
            rpc_sync(0, Block, (b"result", 0))
    rankwire.shutdown()


if __name__ == "__main__":
    main()
