"""Two workers send each other CUDA tensors of the framework that the argument names."""

import importlib
import os
import sys

import rankwire

SKIPPED = 77
LENGTH = 5_000_003
RANK = int(os.environ["RANKWIRE_RANK"])


def skip(reason):
    print(f"skip: {reason}")
    sys.exit(SKIPPED)


try:
    framework = importlib.import_module(sys.argv[1])
except ModuleNotFoundError as error:
    if error.name != sys.argv[1]:
        raise
    skip(f"{sys.executable} has no {error.name}")

if sys.argv[1] == "torch":
    if not framework.cuda.is_available():
        skip(f"torch {framework.__version__} cannot use this machine's GPUs")
    DEVICE = RANK % framework.cuda.device_count()
    PLACE = {"device": f"cuda:{DEVICE}"}

    def select_device():
        framework.cuda.set_device(DEVICE)

    def side_stream():
        return framework.cuda.stream(framework.cuda.Stream())

    def is_on_our_device(tensor):
        return tensor.device == framework.device("cuda", DEVICE)

else:
    if not framework.is_compiled_with_cuda():
        skip(f"paddle {framework.__version__} was built without CUDA")
    DEVICE = RANK % framework.device.cuda.device_count()
    PLACE = {}

    def select_device():
        framework.set_device(f"gpu:{DEVICE}")

    def side_stream():
        return framework.device.stream_guard(framework.device.Stream())

    def is_on_our_device(tensor):
        return tensor.place.is_gpu_place() and tensor.place.gpu_device_id() == DEVICE


def add_late(tensor, other):
    """Adds in place, behind enough work that a copy which ignored the stream would come first."""
    square = framework.zeros([4096, 4096], **PLACE)
    for _ in range(50):
        square = square @ square
    return tensor.add_(other)


def double(tensor):
    select_device()
    assert is_on_our_device(tensor)
    return add_late(tensor, tensor)


select_device()
rankwire.init()
with side_stream():
    # The first round loads kernels and allocates, which may wait for the whole device.
    for first in (1, 2):
        values = framework.arange(first, first + LENGTH, dtype=framework.float32, **PLACE)
        sent = add_late(framework.zeros_like(values), values)
        received = rankwire.rpc_sync(1 - RANK, double, args=(sent,))
        assert is_on_our_device(received)
        assert (received.dtype, received.shape) == (values.dtype, values.shape)
        assert bool((received == values * 2).all())
rankwire.shutdown()
print("complete")
