"""A test double of PyTorch's NCCL backend and of CUDA's streams, under the real torch.distributed.

Gloo moves the data. The double adds what sets NCCL apart, as PyTorch's source has it: a constructor
that waits for every member and cannot be interrupted, a watchdog that may end the process, and
kernels that outlast their calls and that any member's abort lets finish. The workers share state
through files in the current folder.
"""

import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

backends = []
_stalled = False


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    def __init__(self, store, rank, size, timeout):
        self.mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
        self.interface, self.error = os.environ.get("NCCL_SOCKET_IFNAME"), "SUCCESS"
        rendezvous = Path(f"group-{size}-{len(backends)}")
        rendezvous.mkdir(exist_ok=True)
        (rendezvous / str(rank)).touch()
        while len(list(rendezvous.iterdir())) < size:
            time.sleep(0.01)
        super().__init__(store, rank, size, timeout=timeout)
        backends.append(self)

    def time_out(self):
        if self.mode != "0":
            os.abort()
        self.error = "TIMEOUT"

    def get_error(self):
        return SimpleNamespace(name=self.error)


def stall():
    """The kernels from now on wait for a member, until one aborts."""
    global _stalled  # noqa: PLW0603
    _stalled = True


def is_aborted():
    return Path("aborted").exists()


def _abort(group):
    Path("aborted").touch()


def _create(options, _):
    return ProcessGroupNCCL(options.store, options.group_rank, options.group_size, options.timeout)


def _record_event():
    return SimpleNamespace(query=lambda: not _stalled or is_aborted())


def install():
    c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.register_backend("double", _create, extended_api=True, devices=["cpu"])
    dist.ProcessGroup.abort = _abort
    torch.cuda.is_initialized = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.current_stream = lambda: SimpleNamespace(record_event=_record_event)
