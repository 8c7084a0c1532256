"""The driver calls an actor of Ray's."""

import importlib
import os
import tempfile

from bench.actors.workload import Counter, measure

os.environ["HOME"] = tempfile.gettempdir()  # Ray keeps a token there.
ray = importlib.import_module("ray")
ray.init(
    address="local",
    num_cpus=1,
    object_store_memory=1 << 30,
    include_dashboard=False,
    logging_level="error",
    log_to_driver=False,
    _node_ip_address="127.0.0.1",
)
try:
    counter = ray.remote(Counter).remote()
    measure(lambda amount: ray.get(counter.add.remote(amount)), counter.add.remote, ray.get)
finally:
    ray.shutdown()
