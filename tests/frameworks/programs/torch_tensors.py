"""Rank 0 sends rank 1 PyTorch's tensors of every kind, and each check compares what arrives."""

import collections
import contextlib
import gc
import os
import random
import sys
import threading
import time
import unittest.mock
import warnings
import weakref

import torch
from reporting import outcome, report
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import rankwire
from rankwire import _native, _pickling, _tensors, _torch_tensors, rpc_async, rpc_sync

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.uint64, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex64, torch.complex128),
)
MODES = (
    *(contextlib.nullcontext, torch.no_grad, torch.inference_mode, FakeTensorMode),
    *(lambda: torch.device("meta"), lambda: torch.autocast("cpu")),
)


class Tagged(torch.Tensor):
    pass


def echo(value):
    return value


def random_dense(draw, storage):
    dtype = draw.choice(DTYPES)
    room = storage.nbytes() // dtype.itemsize
    shape = [
        draw.choice([0, 1, 2, 3, 5, 40]) or draw.randrange(3) for _ in range(draw.randrange(4))
    ]
    strides = [draw.choice([0, 1, 1, 2, 5, 40]) for _ in shape]
    span = 1 + sum(
        max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True)
    )
    offset = draw.choice([0, draw.randrange(room - span)])
    tensor = torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)
    if dtype.is_complex and draw.random() < 0.5:
        tensor = draw.choice([tensor.conj(), tensor.conj().imag])
    return tensor


def random_other(draw):
    grid = torch.randn(4, 6, generator=torch.Generator().manual_seed(draw.randrange(1000))).relu()
    scales = torch.rand(4, dtype=torch.float64) + 0.1
    makers = [
        grid.to_sparse,
        lambda: grid.to_sparse(1),
        lambda: torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (3,)),  # Not coalesced.
        grid.to_sparse_csr,
        grid.to_sparse_csc,
        lambda: grid.to_sparse_bsr((2, 2)),
        lambda: grid.to_sparse_bsc((2, 3)),
        lambda: torch.quantize_per_tensor(grid, 0.1, 3, torch.quint8),
        lambda: torch.quantize_per_channel(grid, scales, torch.zeros(4).long(), 0, torch.qint8),
        lambda: torch.nested.nested_tensor([grid[0], grid[1, :3]]),
        lambda: grid.to("meta"),
        lambda: grid.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        lambda: grid.as_subclass(Tagged),
        lambda: grid.to(torch.float8_e5m2).as_subclass(Tagged),
        lambda: TwoTensor(grid, grid + 1),
    ]
    return draw.choice(makers)()


def random_tensor(draw, storages):
    dense = draw.random() < 0.6
    tensor = random_dense(draw, draw.choice(storages)) if dense else random_other(draw)
    differentiable = tensor.dtype in {torch.float32, torch.float64, torch.bfloat16, torch.complex64}
    plain = type(tensor) is torch.Tensor and not tensor.is_nested
    if plain and draw.random() < 0.2:
        tensor = torch.nn.Parameter(tensor, differentiable and draw.random() < 0.5)
    elif differentiable and draw.random() < 0.4:
        tensor = tensor.detach().requires_grad_()
        tensor = tensor.clone() if plain and not dense and draw.random() < 0.5 else tensor
    if draw.random() < 0.2:
        tensor.extra = {"step": draw.randrange(9), "owner": tensor if plain else None}
    return tensor


def contents(tensor):
    if isinstance(tensor, TwoTensor):
        return contents(tensor.a), contents(tensor.b)
    if tensor.is_nested:
        return [contents(each) for each in tensor.unbind()]
    if tensor.is_quantized:
        return tensor.qscheme(), tensor.int_repr().tolist(), tensor.dequantize().tolist()
    if tensor.is_sparse:
        return tensor.shape, tensor.is_coalesced(), tensor._nnz(), tensor.to_dense().tolist()
    if tensor.layout is not torch.strided:
        return tensor.shape, tensor.values().shape, tensor.to_dense().tolist()
    layout = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return layout, None if tensor.is_meta else str(tensor.tolist())


def describe(tensor):
    extra = getattr(tensor, "extra", None)
    extra = extra and (extra["step"], extra["owner"] is tensor)
    kind = type(tensor), tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad
    return repr((kind, extra, tensor.is_inference(), contents(tensor.detach())))


def is_dense(tensor):
    plain = type(tensor) in {torch.Tensor, torch.nn.Parameter} and tensor.layout is torch.strided
    return plain and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def overlaps(tensors):
    """For each pair whose bytes overlap: their distance, and whether they have one storage."""
    spans = {
        index: (each.data_ptr(), _native.span(tuple(each.shape), each.stride(), each.itemsize)[1])
        for index, each in enumerate(tensors)
        if is_dense(each) and each.numel()
    }
    return [
        (i, j, other - start, tensors[i].untyped_storage() is tensors[j].untyped_storage())
        for i, (start, size) in spans.items()
        for j, (other, _) in spans.items()
        if start <= other < start + size
    ]


def observe(tensors):
    return [describe(each) for each in tensors], overlaps(tensors)


def random_tensors_arrive_the_same_in_any_mode():
    # Each transport takes half of the seeds.
    for seed in range(os.environ["RANKWIRE_TRANSPORT"] == "grpc", 300, 2):
        draw = random.Random(seed)
        # Small bytes are valid in every dtype but bool, which reads any as true.
        fills = [torch.tensor(draw.choices([0, 1], k=1000), dtype=torch.uint8) for _ in range(2)]
        storages = [each.repeat(draw.choice([80, 400])).untyped_storage() for each in fills]
        sent = [random_tensor(draw, storages) for _ in range(draw.randrange(1, 6))]
        expected = observe(sent)
        assert rpc_sync(1, observe, (sent,)) == expected, seed
        future = rpc_async(1, echo, (sent,))
        with draw.choice(MODES)():
            back = future.wait()
        assert observe(back) == expected, (seed, observe(back), expected)
        assert observe(_pickling.loads(_pickling.dumps(sent, "", 1), "")) == expected, seed
        assert all(each.is_leaf for each in back), seed
        assert all(each.untyped_storage().resizable() for each in back if is_dense(each)), seed


def a_received_tensor_is_an_ordinary_one():
    for length in [0, 3, 1 << 18]:
        with torch.inference_mode():
            tensor = rpc_sync(1, echo, (torch.arange(float(length)),))
        tensor.resize_(length + 10)[length:] = 1
        assert torch.equal(tensor[:length], torch.arange(float(length)))
        tensor.requires_grad_().square().sum().backward()
        assert torch.equal(tensor.grad, 2 * tensor)
        target = rpc_sync(1, torch.zeros, (length,))
        assert torch.cat([tensor.detach()] * 2, out=target.resize_(0)).shape == (2 * length + 20,)
        target = rpc_sync(1, torch.ones, (length + 1,))
        assert target.share_memory_().sum() == length + 1
        rpc_sync(1, torch.ones, (length,)).untyped_storage().resize_(0)


def tensors_are_used_in_place_or_else_copied_if_pytorchs_layout_is_unknown():
    pickled, memory, table = _pickling.dumps(torch.arange(100), "")
    arrived = _native.lasting_memory(memory)
    assert _pickling.loads([pickled, arrived, table], "").data_ptr() == _native.address_of(arrived)
    with unittest.mock.patch.object(_torch_tensors, "_knows_storage_layout", bool):
        copy = _pickling.loads([pickled, arrived, table], "")
        tied_weights_travel_once_and_stay_tied()
    assert copy.data_ptr() != _native.address_of(arrived)
    assert torch.equal(copy.resize_(200)[:100], torch.arange(100))


def tied_weights_travel_once_and_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500, bias=False))
    model[1].weight = model[0].weight
    weights = model.state_dict()
    assert sum(map(len, _pickling.dumps(weights, ""))) < 1.01 * model[0].weight.nbytes
    first, second = rpc_sync(1, echo, (weights,)).values()
    assert first.untyped_storage() is second.untyped_storage()
    copy = rpc_sync(1, echo, (model,))
    assert copy[0].weight is copy[1].weight
    assert torch.equal(copy[1].weight, model[0].weight)


def tensors_beside_a_reference_keep_their_overlap():
    line = torch.zeros(100)
    _, first, second = rpc_sync(1, echo, ((rankwire.RRef(1), line, line[5:]),))
    assert second.data_ptr() - first.data_ptr() == 20


def thin_views_arrive_compact():
    grid = torch.randn(1000, 100, 10, dtype=torch.complex64)
    for view in [grid[:, 3], grid[::50].mT, grid.conj()[::9, 2:5], grid[:, 0].as_subclass(Tagged)]:
        back = rpc_sync(1, echo, (view,))
        assert back.untyped_storage().nbytes() == view.nbytes
        assert type(back) is type(view) and torch.equal(back, view)


def a_lazy_module_arrives_lazy():
    assert rpc_sync(1, echo, (torch.nn.LazyLinear(3),))(torch.ones(5)).shape == (3,)


def sparse_tensors_are_not_kept_once_dropped():
    arrived = weakref.ref(rpc_sync(1, echo, (torch.eye(2).to_sparse(),)))
    assert arrived() is None


def freeing_a_storage_after_the_call_has_started_changes_nothing():
    for start in [
        lambda *call: rpc_async(*call).wait,
        lambda *call: rankwire.remote(*call).to_here,
    ]:
        tensor = torch.ones(1 << 23)
        outcome = start(1, torch.sum, (tensor,))
        tensor.untyped_storage().resize_(0)
        assert outcome() == 1 << 23


class Freeing:
    """Frees a storage in the middle of the pickling, as another thread might."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        self.tensor.untyped_storage().resize_(0)
        return int, ()


def a_tensor_whose_storage_is_gone_is_refused():
    whole = torch.ones(1 << 22)
    views = [whole, whole[1024:2048], whole[::1000], whole.as_subclass(Tagged)]
    for value in [(whole, Freeing(whole)), *views, torch.nn.Parameter(whole)]:
        try:
            rpc_sync(1, id, (value,))
        except (rankwire.SerializationError, ValueError) as error:
            assert "storage has been freed" in str(error)
        else:
            raise AssertionError("it was sent")


model, lock = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(40))), threading.Lock()
wide, training = torch.zeros(1000, 1000), []
tagged = model[0].bias.detach().as_subclass(Tagged)


def train():
    for step in range(sys.maxsize):
        with lock, torch.no_grad():
            for each in [wide[:, 0], *model.parameters()]:
                each.fill_(step)
        if not training:
            return
        time.sleep(0)


def read_weights():
    with lock:
        weights = {**model.state_dict(), "column": wide[:, 0], "tagged": tagged}
        # A collection is soon due, and would release the GIL to free these.
        gc.collect(0)
        garbage = [torch.zeros(1 << 20) for _ in range(10)]
        garbage.append(garbage)
        return weights


def start_training():
    # A switch that is forced just before the function returns is not the library's doing.
    sys.setswitchinterval(30)
    gc.set_threshold(100)
    for each in [wide, *model.parameters()]:
        torch.nn.init.zeros_(each)
    training.append(threading.Thread(target=train))
    training[0].start()


def stop_training():
    training.pop().join()
    sys.setswitchinterval(0.005)


def a_state_dict_is_of_one_step_though_a_thread_waits_to_change_it():
    rpc_sync(1, start_training)
    try:
        replies = [rpc_sync(1, read_weights) for _ in range(20)]
    finally:
        rpc_sync(1, stop_training)
    for weights in replies:
        assert len(torch.cat([each.flatten() for each in weights.values()]).unique()) == 1


def no_bytecode_runs_while_a_state_dict_is_pickled():
    value = collections.OrderedDict(state=model.state_dict(), own=dict(model.named_parameters()))
    _native.dump(value, "")
    ran = []
    sys.setprofile(lambda frame, event, _: event == "call" and ran.append(frame.f_code.co_name))
    _native.dump(value, "")
    sys.setprofile(None)
    assert ran == []


def only_a_tensor_that_alone_has_its_memory_goes_without_a_copy():
    def owns(tensor, *_others):
        return _tensors.own_memory([tensor])

    def new():
        return torch.ones(1 << 20)

    assert owns(new())
    assert owns(rpc_sync(1, new))
    for other in [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage]:
        tensor = new()
        assert not owns(tensor, other(tensor)), other
    tensor = new()
    assert not owns(tensor[1:], tensor)
    assert not owns(torch.from_numpy(new().numpy()))
    assert not owns(new().share_memory_())
    assert not owns(*rpc_sync(1, echo, ((tensor, tensor[1:]),)))


warnings.simplefilter("ignore")
rankwire.init()
if rankwire.me().rank == 0:
    report(0, {name: outcome(globals()[name]) for name in sys.argv[1:]})
rankwire.shutdown()
