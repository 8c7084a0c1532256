"""Teaches a language model to praise a movie, by reinforcement learning.

Rollout workers fetch the newest weights, write reviews and put them in a replay buffer, which is an
actor. Trainers learn from those in lockstep. Kill a rollout worker, or add one, at any time.

pip install torch transformers
rankwire run --elastic --group trainer=2 --group rollout=3 -- python rl.py [MODEL [STEPS]]

To add one, with the address that the launcher prints:
RANKWIRE_GROUP=rollout RANKWIRE_COORDINATOR=HOST:PORT python rl.py [MODEL [STEPS]]
"""

import asyncio
import collections
import re
import sys
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[import-not-found]

import rankwire.torch

MODEL = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
STEPS = int(sys.argv[2]) if sys.argv[2:] else 20
PROMPT, REVIEWS, LENGTH = "The movie was really", 16, 4
PRAISE = {"good", "great", "fun", "funny", "cool", "nice", "amazing", "awesome", "beautiful"}


@dataclass
class Batch:
    worker: str
    version: int  # Of the weights that wrote it.
    tokens: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor
    uses: int = 0


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.batches: collections.deque[Batch] = collections.deque(maxlen=capacity)
        self.taken: collections.Counter[str] = collections.Counter()  # From each worker.
        self.added = asyncio.Event()

    async def add(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.added.set()

    async def sample(self, oldest: int) -> Batch:
        """Returns the least used batch of version `oldest` or later, once there is one."""
        while not (recent := [each for each in self.batches if each.version >= oldest]):
            self.added.clear()
            await self.added.wait()
        batch = min(recent, key=lambda each: (each.uses, self.taken[each.worker]))
        batch.uses += 1
        self.taken[batch.worker] += 1
        return batch


def reward(review: str) -> float:
    return len(PRAISE.intersection(re.findall(r"\w+", review.lower())))


def log_probs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[:, -LENGTH:, None]).squeeze(-1)


def roll_out() -> None:
    buffer = rankwire.find_actor("replay")
    prompts = tokenizer([PROMPT] * REVIEWS, return_tensors="pt")
    version, _ = rankwire.fetch("policy", into=model.state_dict())
    while version <= STEPS:
        written = model.generate(**prompts, return_dict_in_generate=True, output_logits=True)
        tokens, logits = written.sequences, torch.stack(written.logits, dim=1)
        rewards = torch.tensor([reward(tokenizer.decode(each)) for each in tokens]).float()
        batch = Batch(rankwire.me().name, version, tokens, log_probs(logits, tokens), rewards)
        buffer.rpc_sync().add(batch)
        version, _ = rankwire.fetch("policy", newer_than=version, into=model.state_dict())


def train() -> None:
    trainers = rankwire.group()
    rankwire.torch.init_process_group("gloo", group=trainers)
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)  # The rest never changes, so it is sent only once.
    parallel = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    optimizer = torch.optim.Adam(model.transformer.h[-1].parameters(), lr=3e-4)
    if trainers.rank == 0:
        rankwire.actor(rankwire.me(), ReplayBuffer, args=(16,), name="replay")
        rankwire.publish("policy", model.state_dict())
    buffer = rankwire.find_actor("replay")
    for step in range(1, STEPS + 1):
        batch = buffer.rpc_sync().sample(oldest=step - 3)
        logits = parallel(batch.tokens[:, :-1], logits_to_keep=LENGTH).logits
        # PPO's clipped objective, since the weights have moved on since the batch was written.
        ratio = (log_probs(logits, batch.tokens) - batch.log_probs).exp()
        advantage = (batch.rewards - batch.rewards.mean())[:, None]
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if trainers.rank == 0:
            rankwire.publish("policy", model.state_dict())
        best = tokenizer.decode(batch.tokens[batch.rewards.argmax()])
        print(f"step {step}: reward {batch.rewards.mean():.2f} from {batch.worker}: {best!r}")
    trainers.barrier()
    print(f"trained in generation {trainers.generation()}")
    torch.distributed.destroy_process_group()


torch.set_num_threads(1)
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
model.generation_config.update(
    do_sample=True, top_k=0, max_new_tokens=LENGTH, eos_token_id=None, pad_token_id=0
)
rankwire.init()
torch.manual_seed(int.from_bytes(rankwire.me().name.encode()) % 2**31)
if rankwire.me().group == "trainer":
    train()
else:
    roll_out()
rankwire.shutdown()
