"""Publishes Paddle's tensors, and each check fetches them, mostly into others."""

import sys
import unittest

import numpy as np
import paddle
from reporting import outcome, report

import rankwire

raises = unittest.TestCase().assertRaisesRegex


def through(value, into=None):
    rankwire.publish("policy", value)
    return rankwire.fetch("policy", into=into)[1]


def assert_same(left, right):
    assert len(left) == len(right)
    for key in left:
        np.testing.assert_array_equal(left[key].numpy(), right[key].numpy(), strict=True)


def tied_model(seed):
    paddle.seed(seed)
    layers = [paddle.nn.Linear(300, 300), paddle.nn.BatchNorm1D(300), paddle.nn.Linear(300, 300)]
    layers[2].weight = layers[0].weight
    return paddle.nn.Sequential(*layers)


def step(model, optimizer):
    optimizer.clear_grad()
    model(paddle.eye(4, 300)).square().mean().backward()
    optimizer.step()


def a_model_is_written_in_place_and_trains_on():
    trained, model = tied_model(0), tied_model(1)
    addresses = [each.data_ptr() for each in model.parameters()]
    frozen = [each.stop_gradient for each in model.parameters()]
    through(trained.state_dict(), model.state_dict())
    assert_same(model.state_dict(), trained.state_dict())
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert [each.stop_gradient for each in model.parameters()] == frozen
    for each in (trained, model):
        step(each, paddle.optimizer.SGD(0.1, each.parameters()))
    assert_same(model.state_dict(), trained.state_dict())
    assert_same(rankwire.fetch("policy")[1], tied_model(0).state_dict())


def an_optimizer_is_written_in_place():
    model = tied_model(0)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    step(model, optimizer)
    earlier = {key: each.clone() for key, each in optimizer.state_dict().items()}
    rankwire.publish("optimizer", optimizer.state_dict())
    step(model, optimizer)
    rankwire.fetch("optimizer", into=optimizer.state_dict())
    assert_same(optimizer.state_dict(), earlier)


def views_are_written_through():
    whole = paddle.zeros([6, 8])
    value = {
        "left": paddle.rand([4, 6]),
        "right": paddle.rand([2, 3]).t(),
        "half": paddle.rand([5]).astype("bfloat16"),
        "scalar": paddle.to_tensor(3),
        "none": paddle.zeros([0, 2]),
    }
    target = {key: paddle.zeros(each.shape, each.dtype) for key, each in value.items()}
    target.update(left=whole[:, :4].t(), right=whole[::2, 4::2])
    through(value, target)
    assert_same(target, value)
    expected = np.zeros((6, 8), np.float32)
    expected[:, :4], expected[::2, 4::2] = value["left"].numpy().T, value["right"].numpy()
    np.testing.assert_array_equal(whole.numpy(), expected)


def a_tensor_and_its_transpose_are_not_taken_for_tied():
    value, square = paddle.rand([3, 3]), paddle.zeros([3, 3])
    through([value, value.t()], [square, square.t()])
    np.testing.assert_array_equal(square.numpy(), value.numpy())


def a_mismatch_names_the_key_and_writes_nothing():
    tied = paddle.zeros([4])
    value = {"weight": paddle.ones([4]), "bias": paddle.rand([4])}
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(1, 4)
    for bias, message in [
        (lazy.bias, "has no memory yet"),
        (paddle.zeros([5]), r"has the shape \(5,\), not \(4,\)"),
        (paddle.zeros([4], "float64"), "has the dtype"),
        (np.zeros(4, np.float32), "is a numpy.ndarray, not a paddle.Tensor"),
        (paddle.zeros([1]).as_strided([4], [0]), "repeats its elements"),
        (tied, r"is tied to into\['weight'\], and their values differ"),
    ]:
        with raises(ValueError, r"nothing was written: into\['bias'\] " + message):
            through(value, {"weight": tied, "bias": bias})
        assert not tied.numpy().any()


def a_result_keeps_its_ties_and_loads():
    state = tied_model(0).state_dict()
    result = through(state)
    assert result["0.weight"].data_ptr() == result["2.weight"].data_ptr()
    model = tied_model(1)
    model.set_state_dict(result)
    assert_same(model.state_dict(), state)


rankwire.init()
report(0, {name: outcome(globals()[name]) for name in sys.argv[1:]})
rankwire.shutdown()
