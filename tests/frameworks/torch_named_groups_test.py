"""Process groups and sharded snapshots in named groups, under real PyTorch and Gloo."""

import pytest

SHARDS = ["fsdp", "hsdp", "fsdp_over_tensor_parallel", "placements", "nested", "errors", "stores"]


def run(python, scenario, **env):
    command = python.executable, python.program("torch_named_groups"), scenario
    return python.run(*command, env={"GLOO_SOCKET_IFNAME": "lo", **env})


def test_a_loss_aborts_only_its_own_group_which_a_replacement_then_joins(pytorch):
    """Each worker gives its group's generation, its rank there, and a sum of its group's bits."""
    assert run(pytorch, "losses") == [
        [1, 0, 0b0101],
        [2, 0, 0b1010],
        [1, 1, 0b0101],
        [2, 1, 0b1010],
    ]


@pytest.fixture(scope="module", params=["auto", pytest.param("grpc", marks=pytest.mark.slow)])
def outcomes(pytorch, request):
    return run(pytorch, "shards", RANKWIRE_TRANSPORT=request.param)[1:]


@pytest.mark.parametrize("check", SHARDS)
def test_shards(outcomes, check):
    found = [each[check] for each in outcomes]
    assert found == ["passed"] * 4, "\n".join(dict.fromkeys(found))
