"""CPU tensors of the real PyTorch and Paddle, between two workers."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["torch", "paddle"])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def seen(frameworks, framework):
    (report,) = frameworks.run_job(2, "tensors", framework)
    return report


def test_tensors_keep_their_type_layout_and_values_both_ways(seen):
    assert {"bfloat16", "sliced", "parameter", "empty", "scalar"} < seen["journeys"].keys()
    for name, journey in seen["journeys"].items():
        assert journey["there"] == journey["sent"], name
        assert journey["back"] == journey["sent"], name


def test_elements_are_copied_neither_into_the_pickle_nor_out_of_it(seen):
    for copies in seen["copies"]:
        assert copies["pickle bytes"] < 600
        assert copies["sent in place"]
        assert copies["used in place"]


def test_tensors_arrive_writable_and_apart_from_the_originals(seen):
    assert seen["written"] == seen["written here"] == [[True, 6], [True, 200_000]]
    assert seen["originals"] == [3, 100_000]


def test_a_tensor_that_needs_a_gradient_arrives_as_a_leaf(seen):
    assert seen["gradient"] == [[0, 2, 4]]


def test_a_thin_view_of_a_large_tensor_is_compacted(seen):
    column = seen["column"]
    assert column["bytes"] < 5000
    assert column["there"]["layout"][:2] == [[1], True]
    assert column["back"]["values"] == column["sent"]["values"]


def test_a_sparse_tensor_is_pickled_by_torch_and_refused_for_paddle(seen, framework):
    if framework == "torch":
        assert seen["sparse"] == [[1, 0], [0, 1]]
    else:
        assert "needs to_dense() first" in seen["sparse"]
