"""PyG's DistNeighborLoader on Rankwire: two trainers, with WORKERS samplers of a START_METHOD each.

PyG leaves METIS and three local kernels to pyg-lib, which PyPI does not have. They are written out
here for sampling all neighbors. Everything that crosses processes is PyG's own.
"""

# ruff: noqa: E402

import itertools
import multiprocessing
import os
import sys

import rankwire.torch.rpc

rankwire.torch.rpc.install()

import torch
from reporting import report

torch.jit.script = lambda function, *_, **__: function  # PyG 2.8 needs this on PyTorch 2.16.

from torch_geometric import distributed
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData

# Its notice of deprecation has a misspelt keyword, and raises TypeError on PyTorch's RPC too.
distributed.dist_neighbor_sampler.warn = lambda *_, **__: None

NODES = 12


def sample_neighbors(colptr, row, seeds, *_):
    edges = [torch.arange(colptr[seed], colptr[seed + 1]) for seed in seeds]
    ends = list(itertools.accumulate(map(len, edges), initial=len(seeds)))
    return torch.cat([seeds, row[torch.cat(edges)]]), torch.cat(edges), ends


def merge_outputs(nodes, edges, ends, partitions, orders, *_):
    spans = [(p, ends[p][i], ends[p][i + 1]) for p, i in zip(partitions, orders, strict=True)]
    return (
        torch.cat([nodes[p][a:b] for p, a, b in spans]),
        torch.cat([edges[p][a - ends[p][0] : b - ends[p][0]] for p, a, b in spans]),
        None,
        [b - a for _, a, b in spans],
    )


def relabel(seeds, neighbors, counts, *_):
    order = list(dict.fromkeys([*seeds.tolist(), *neighbors.tolist()]))
    row = torch.tensor([order.index(each) for each in neighbors.tolist()])
    return row, torch.repeat_interleave(torch.tensor(counts))


torch.ops.pyg.dist_neighbor_sample = sample_neighbors
torch.ops.pyg.merge_sampler_outputs = merge_outputs
torch.ops.pyg.relabel_neighborhood = relabel
ClusterData._metis = lambda _, edges, nodes: torch.arange(nodes) % 2


def partition():
    """A ring, on which each node's two neighbors are in the other partition."""
    ids = torch.arange(NODES)
    edges = torch.stack([torch.cat([(ids + 1) % NODES, (ids - 1) % NODES]), ids.repeat(2)])
    data = Data(x=10.0 * ids.unsqueeze(1), edge_index=edges)
    distributed.Partitioner(data, 2, "parts").generate_partition()


def agent_name(batch):
    batch.agent = rankwire.me().name
    return batch


def train(rank, workers, start_method):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    stores = distributed.LocalFeatureStore, distributed.LocalGraphStore
    loader = distributed.DistNeighborLoader(
        tuple(each.from_partition("parts", rank) for each in stores),
        num_neighbors=[-1, -1],
        master_addr="127.0.0.1",
        master_port=7001,
        current_ctx=distributed.DistContext(rank, rank, 2, 2, "trainer"),
        input_nodes=torch.arange(rank, NODES, 2),
        async_sampling=False,
        filter_per_worker=True,
        transform=agent_name,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context=start_method if workers else None,
    )
    seen = [
        [batch.agent, batch.n_id[0].item(), sorted(batch.x.flatten().tolist()), batch.num_edges]
        for batch in loader
    ]
    torch.distributed.barrier()
    distributed.rpc.shutdown_rpc()
    report(rank, seen)


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="7000", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    partition()
    args = int(sys.argv[1]), sys.argv[2]
    fork = multiprocessing.get_context("fork")
    trainers = [fork.Process(target=train, args=(rank, *args)) for rank in (0, 1)]
    for each in trainers:
        each.start()
    for each in trainers:
        each.join()
    sys.exit(any(each.exitcode for each in trainers))
