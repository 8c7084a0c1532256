"""TorchRL's RPC collector and remote replay buffer, on Rankwire, with the START_METHOD given."""

import multiprocessing
import sys

# As a program may, it has imported the library before the call of install().
import torch
from reporting import report
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributed import rpc
from torchrl.collectors.distributed import RPCCollector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement
from torchrl.data import RemoteTensorDictReplayBuffer as Buffer
from torchrl.envs import PendulumEnv


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.torque = torch.nn.Parameter(torch.tensor([0.25]))

    def forward(self, angle):
        return self.torque.detach().expand(*angle.shape, 1).clone()


def agent_name():
    return sys.modules["rankwire"].me().name


def collect(sync):
    """The policy's action is its one weight, so each batch shows which weights its worker had."""
    policy = TensorDictModule(Constant(), in_keys=["th"], out_keys=["action"])
    collector = RPCCollector(
        [PendulumEnv] * 2, policy, frames_per_batch=8, total_frames=24, launcher="mp", sync=sync
    )
    seen = {"agents": [rpc.rpc_sync(rank, agent_name) for rank in range(3)], "batches": []}
    for batch in collector:
        seen["batches"].append([batch.numel(), batch["action"].unique().tolist()])
        if sync:
            policy.module.torque.data += 0.25
            collector.update_policy_weights_()
    collector.shutdown()
    return {**seen, "exits": [job.exitcode for job in collector.jobs]}


def make_buffer():
    storage, sampler = LazyTensorStorage(100), SamplerWithoutReplacement()
    return Buffer(storage=storage, sampler=sampler)


def join(name, rank):
    """With no world size, so that the holder can leave on its own."""
    options = rpc.TensorPipeRpcBackendOptions(init_method="tcp://localhost:7000")
    rpc.init_rpc(name, rank=rank, rpc_backend_options=options)


def hold_buffer(joined, done):
    join("buffer", 1)
    joined.set()
    done.wait(120)
    rpc.shutdown()


def replay():
    joined, done = multiprocessing.Event(), multiprocessing.Event()
    holder = multiprocessing.Process(target=hold_buffer, args=(joined, done))
    holder.start()
    join("trainer", 0)
    joined.wait(120)
    buffer = rpc.remote("buffer", make_buffer)
    for first in (0, 5):
        data = TensorDict(reward=torch.arange(first, first + 5), batch_size=[5])
        rpc.rpc_sync(buffer.owner(), Buffer.extend, args=(buffer, data))
    sample = rpc.rpc_sync(buffer.owner(), Buffer.sample, args=(buffer, 10))
    done.set()
    holder.join()
    rpc.shutdown()
    return {"rewards": sorted(sample["reward"].tolist()), "exit": holder.exitcode}


# A child that is spawned does not run this part, and must have Rankwire's RPC all the same.
if __name__ == "__main__":
    import rankwire.torch.rpc

    rankwire.torch.rpc.install()
    multiprocessing.set_start_method(sys.argv[1], force=True)
    report(0, {"sync": collect(True), "async": collect(False), "replay": replay()})
