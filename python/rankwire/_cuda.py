"""Copies CUDA tensors' memory to the host to send it, and to a device when it arrives."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rankwire import _native, _process_state
from rankwire._errors import ConfigError, SerializationError, from_status

if TYPE_CHECKING:
    import torch
    from typing_extensions import Buffer

# While it is set, a CUDA tensor arrives as a CPU tensor, for a caller that copies it itself.
stays_on_host = contextvars.ContextVar("stays_on_host", default=False)


@contextlib.contextmanager
def keeping_on_host(keep: bool = True) -> Iterator[None]:
    """For a whole model, of which a second copy might not fit on the device."""
    before = stays_on_host.set(keep)
    try:
        yield
    finally:
        stays_on_host.reset(before)


def download(address: int, size: int, stream: int) -> Buffer:
    """Returns a copy of device memory, as it is after the work that is queued on `stream`."""
    return _native.cuda_download(address, size, stream)[0] if size else b""


def upload(memory: Buffer, address: int, stream: int) -> None:
    if memoryview(memory).nbytes:
        _native.cuda_upload(memory, address, stream)


@contextlib.contextmanager
def receiving_device(framework: str, has_cuda: bool) -> Iterator[int]:
    """Gives the device on which tensors arrive, and explains a failure to put one there."""
    session = _process_state.current()
    try:
        default = session.agent.cuda_device()
        if not has_cuda:
            raise ConfigError(f"its {framework} was built without CUDA")
        yield default if session.cuda_device is None else session.cuda_device
    except Exception as error:
        message = (
            f'worker "{session.agent.worker()[0]}" cannot receive a CUDA tensor, so send it '
            f"tensor.cpu(): {error}"
        )
        if isinstance(error, ConfigError):
            raise from_status("FAILED_PRECONDITION", message, kind=ConfigError) from None
        raise SerializationError(message) from error


def torch_storage(memory: Buffer) -> torch.UntypedStorage:
    """Returns a copy of `memory` on this worker's device, ready for the current stream."""
    import torch

    # A new thread's device is 0. Leaving `torch.cuda.stream` selects the thread's device again,
    # which makes a context there; leaving `torch.cuda.device` makes none.
    with receiving_device("PyTorch", torch.backends.cuda.is_built()) as device:
        # Any stream of PyTorch's may hold a collective that is waiting for the sender.
        stream = _native.cuda_upload_stream(device)
        with torch.cuda.device(device):
            # The allocator gives a stream only memory that no other stream is still using.
            with torch.cuda.stream(torch.cuda.ExternalStream(stream, device)):
                size = memoryview(memory).nbytes
                block = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")
            upload(memory, block.data_ptr(), stream)
            block.record_stream(torch.cuda.current_stream(device))
    return block.untyped_storage()
