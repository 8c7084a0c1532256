"""Rank 0 calls an actor on rank 1."""

# Unbundled, the extension needs the toolchain's libstdc++, and NumPy would load the system's.
import rankwire

# isort: split
from bench.actors.workload import Counter, measure

rankwire.init()
if rankwire.me().rank == 0:
    counter = rankwire.actor(1, Counter)
    measure(
        lambda amount: counter.rpc_sync().add(amount),
        lambda amount: counter.rpc_async().add(amount),
        lambda future: future.wait(),
    )
rankwire.shutdown()
