"""Two replicas of torchft and a spare, which has done its imports and waits for one to die."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import socket
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.synchronize import Event
from typing import Any

import torch.distributed as dist

from bench.recovery import training

_TIMEOUT = timedelta(seconds=60)
_LIGHTHOUSE = "127.0.0.1:29510"

# It gives out this host's name as its address, which a private network cannot resolve.
socket.gethostname = lambda: "localhost"
torchft = importlib.import_module("torchft")


def work(number: int, may_begin: Event) -> None:
    model, optimizer = training.make()

    def load(saved: Any) -> None:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    training.tell("ready")
    may_begin.wait()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(_TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        use_async_quorum=False,  # Or the step in which a replica heals would count only one.
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{_LIGHTHOUSE}",
        replica_id=f"replica{number}",
    )
    # Its DistributedDataParallel fails an assertion of its own when a replica is killed.
    averaging: list[Any] = []
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(
            lambda parameter: averaging.append(manager.allreduce(parameter.grad))
        )

    class Optimizer(torchft.Optimizer):  # type: ignore[misc, name-defined]
        def step(self) -> None:
            while averaging:
                averaging.pop().wait()
            super().step()

    committing = Optimizer(manager, optimizer)
    while True:
        before = manager.current_step()
        training.step(model, committing)
        if manager.current_step() > before:
            training.tell("step", manager.current_step())


if __name__ == "__main__":
    lighthouse = importlib.import_module("torchft._torchft").LighthouseServer(_LIGHTHOUSE, 2)
    spawn = multiprocessing.get_context("spawn")
    gates = [spawn.Event() for _ in range(3)]
    replicas = [spawn.Process(target=work, args=each) for each in enumerate(gates)]
    for replica in replicas:
        replica.start()
    gates[0].set()
    gates[1].set()
    ended = wait([each.sentinel for each in replicas])
    gates[2].set()
    wait([each.sentinel for each in replicas if each.sentinel not in ended])
    os._exit(1)
