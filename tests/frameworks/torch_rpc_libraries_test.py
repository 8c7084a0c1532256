"""Libraries that are built on `torch.distributed.rpc`, unedited, after `install()`."""

import pytest

from tools.dev import pins
from tools.dev.frameworks import extra_packages

pytestmark = pytest.mark.slow


def run(frameworks, library, specs, *args):
    python = frameworks.with_folder(extra_packages(frameworks.executable, library, specs))
    return python.run(python.executable, python.program(f"library_{library}"), *args)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_torchrl_collects_with_new_weights_and_samples_a_remote_buffer(frameworks, start_method):
    (seen,) = run(frameworks, "torchrl", pins.TORCHRL, start_method)
    job = {"agents": ["TRAINER_NODE", "COLLECTOR_NODE_1", "COLLECTOR_NODE_2"], "exits": [0, 0]}
    assert seen["sync"] == {**job, "batches": [[8, [0.25]], [8, [0.5]], [8, [0.75]]]}
    assert seen["async"] == {**job, "batches": [[8, [0.25]]] * 3}
    assert seen["replay"] == {"rewards": list(range(10)), "exit": 0}


@pytest.mark.parametrize(("workers", "start_method"), [(0, "none"), (2, "fork"), (1, "spawn")])
def test_pyg_samples_neighbors_and_features_across_partitions(frameworks, workers, start_method):
    reports, samplers = run(frameworks, "pyg", pins.PYG, workers, start_method), max(workers, 1)
    assert len(reports) == 2
    for rank, batches in enumerate(reports):
        # Two hops on a ring of 12 reach five nodes by six edges. A node's feature is 10 x its id.
        assert batches == [
            [
                f"mp_sampling_worker-{rank * samplers + index % samplers}",
                seed,
                sorted(10 * ((seed + step) % 12) for step in range(-2, 3)),
                6,
            ]
            for index, seed in enumerate(range(rank, 12, 2))
        ]
