"""Publishes PyTorch's tensors, and each check fetches them, mostly into others."""

import contextlib
import copy
import pickle
import sys
import unittest

import torch
from reporting import outcome, report

import rankwire
from rankwire import _torch_tensors

raises = unittest.TestCase().assertRaisesRegex


def through(value, into=None):
    rankwire.publish("policy", value)
    return rankwire.fetch("policy", into=into)[1]


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def tied_model(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(2000, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 2000)
    )
    model[2].weight = model[0].weight
    return model.to(dtype)


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.arange(8)).square().mean().backward()
        optimizer.step()
    return optimizer


def a_model_is_written_in_place_in_any_mode():
    modes = (contextlib.nullcontext, torch.no_grad, torch.inference_mode)
    for mode, dtype in zip(modes, (torch.float32, torch.bfloat16, torch.float16), strict=True):
        trained, model = tied_model(0, dtype), tied_model(1, dtype)
        addresses = [each.data_ptr() for each in model.parameters()]
        for keep_vars in (False, True):
            torch.nn.init.normal_(trained[0].weight)
            with mode():
                through(trained.state_dict(), model.state_dict(keep_vars=keep_vars))
            assert_same(model.state_dict(), trained.state_dict())
        assert [each.data_ptr() for each in model.parameters()] == addresses
        assert model[2].weight is model[0].weight
        assert all(each.requires_grad and each.is_leaf for each in model.parameters())


def a_model_made_in_inference_mode_is_written_outside_it():
    with torch.inference_mode():
        model = tied_model(1)
    through(tied_model(0).state_dict(), model.state_dict())
    assert_same(model.state_dict(), tied_model(0).state_dict())


def an_optimizer_goes_on_from_what_was_written():
    trained, model = tied_model(0), tied_model(1)
    theirs, ours = train(trained, 3), train(model, 1)
    value = (trained.state_dict(), theirs.state_dict())
    through(value, (model.state_dict(), ours.state_dict()))
    for each, optimizer in ((trained, theirs), (model, ours)):
        optimizer.zero_grad()
        each(torch.arange(8)).sum().backward()
        optimizer.step()
    assert_same(model.state_dict(), trained.state_dict())
    with raises(ValueError, r"into\[1\]\['state'\] lacks the key 0, 1, 2"):
        through(value, (model.state_dict(), train(model, 0).state_dict()))


def views_are_written_through():
    whole = torch.zeros(600, 400)
    value = {"left": torch.rand(200, 600), "right": torch.rand(100, 300).t(), "none": torch.ones(0)}
    target = {"left": whole[:, :200].t(), "right": whole[::2, 200::2], "none": torch.ones(0)}
    through(value, target)
    assert_same(target, value)
    assert not whole[1::2, 200:].any()
    assert_same(
        through(torch.eye(3).to_sparse(), torch.ones(3, 3).to_sparse()).to_dense(), torch.eye(3)
    )


def a_mismatch_names_the_key_and_writes_nothing():
    freed, tied = torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    for bias, message in [
        (torch.zeros(5), r"has the shape \(5,\), not \(4,\)"),
        (torch.zeros(4, dtype=torch.bfloat16), "has the dtype torch.bfloat16, not torch.float32"),
        (torch.zeros(4, device="meta"), "is on the meta device"),
        (torch.zeros(4).to_sparse(), "has the layout torch.sparse_coo"),
        (torch.zeros(1).expand(4), "repeats its elements"),
        (freed, "has had its storage freed"),
        (torch.nn.UninitializedParameter(), "is not initialized"),
        (tied.detach(), r"is tied to into\['weight'\], and their values differ"),
        ([0.0] * 4, "is a list, not a torch.Tensor"),
    ]:
        with raises(ValueError, r"nothing was written: into\['bias'\] " + message):
            through(
                {"weight": torch.ones(4), "bias": torch.rand(4)}, {"weight": tied, "bias": bias}
            )
        assert not tied.any()
    with raises(TypeError, r"give its state_dict\(\)"):
        through(tied_model(0).state_dict(), tied_model(1))


def a_result_has_ordinary_tensors_and_its_ties():
    state = tied_model(0).state_dict()
    with torch.inference_mode():
        result = through(state)
    assert_same(result, state)
    assert result["0.weight"].data_ptr() == result["2.weight"].data_ptr()
    tied_model(1).load_state_dict(result)
    assert_same(copy.deepcopy(result), state)
    for key, tensor in result.items():
        assert not tensor.is_inference()
        if key != "2.weight":
            tensor.resize_(1 << 20)
            assert_same(tensor[: state[key].numel()], state[key].flatten())
            tensor.zero_()
    assert_same(rankwire.fetch("policy")[1], state)


class FromDevice:
    """Pickles as a CUDA tensor of floats does."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return from_device, (pickle.PickleBuffer(self.data),)


def from_device(memory):
    storage = _torch_tensors._in_default_modes(_torch_tensors._rebuild_cuda_storage, memory)
    return torch.empty(0, device=storage.device).set_(storage)


def a_sparse_target_of_another_size_is_refused():
    into = {"dense": torch.zeros(2), "sparse": torch.eye(2).to_sparse_csr()}
    with raises(ValueError, r"into\['sparse'\] stores 2 elements, not 4"):
        through({"dense": torch.ones(2), "sparse": torch.ones(2, 2).to_sparse_csr()}, into)
    assert not into["dense"].any()


def a_cuda_tensor_goes_into_a_cpu_tensor_without_a_gpu():
    values = torch.rand(100_000)
    sent = FromDevice(bytearray(bytes(values.view(torch.uint8).tolist())))
    assert_same(through(sent, torch.zeros(100_000)), values)
    if not torch.cuda.is_available():
        with raises(rankwire.ConfigError, "cannot receive a CUDA tensor"):
            through(sent)


rankwire.init()
report(0, {name: outcome(globals()[name]) for name in sys.argv[1:]})
rankwire.shutdown()
