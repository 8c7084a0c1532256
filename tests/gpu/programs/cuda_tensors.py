"""Two workers send each other CUDA tensors. The arguments name the framework, and the way."""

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

    peak_memory = framework.cuda.max_memory_allocated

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

    peak_memory = framework.device.cuda.max_memory_allocated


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


def calls(values):
    sent = add_late(framework.zeros_like(values), values)
    received = rankwire.rpc_sync(1 - RANK, double, args=(sent,))
    assert is_on_our_device(received)
    assert (received.dtype, received.shape) == (values.dtype, values.shape)
    assert bool((received == values * 2).all())


def snapshots(values):
    sent = add_late(framework.zeros_like(values), values)
    value = {"weight": sent, "tied": sent, "others": [sent + index for index in range(4)]}
    version = rankwire.publish(f"from {RANK}", value)
    theirs = {"name": f"from {1 - RANK}", "newer_than": version - 1}
    received = rankwire.fetch(**theirs)[1]
    assert is_on_our_device(received["weight"])
    assert received["weight"].data_ptr() == received["tied"].data_ptr()
    assert bool((received["weight"] == values).all())

    target = {"weight": framework.zeros_like(values), "tied": framework.zeros_like(values).cpu()}
    target["others"] = [framework.zeros_like(values) for _ in range(4)]
    # It sets a new peak. Paddle exceeds that by one tensor, and a whole second copy would by five.
    ballast = framework.zeros([peak_memory()], dtype=framework.uint8, **PLACE)
    address, peak = target["weight"].data_ptr(), peak_memory()
    rankwire.fetch(**theirs, into=target)
    assert peak_memory() - peak < 3 * 4 * LENGTH
    del ballast
    assert target["weight"].data_ptr() == address
    assert bool((target["weight"] == values).all())
    assert not is_on_our_device(target["tied"])
    assert float(target["tied"][-1]) == float(values[-1])
    rankwire.barrier()


select_device()
rankwire.init()
with side_stream():
    # The first round loads kernels and allocates, which may wait for the whole device.
    for first in (1, 2):
        way = {"calls": calls, "snapshots": snapshots}[sys.argv[2]]
        way(framework.arange(first, first + LENGTH, dtype=framework.float32, **PLACE))
rankwire.shutdown()
print("complete")
