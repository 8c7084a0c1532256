"""A trainer sends a language model to three workers after each step. One of them is killed.

pip install torch transformers
rankwire run -n 4 --elastic -- python weights.py
"""

import os
import signal
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[import-not-found]

import rankwire

MODEL, STEPS, FATAL_VERSION = "distilbert/distilgpt2", 6, 2
PROMPT = "After every step, the trainer"
LESSON = f"{PROMPT} publishes its weights, and each worker fetches them."


def generate() -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    return str(tokenizer.decode(tokens[0]))


def train() -> None:
    lesson = tokenizer(LESSON, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(lesson, labels=lesson).loss
        loss.backward()
        optimizer.step()
        version = rankwire.publish("weights", model.state_dict())  # It waits for no worker.
        print(f"published version {version}: loss {loss.item():.3f}")


def follow() -> None:
    """Takes the newest version each time, so a slow or late worker skips some."""
    version = 0
    while version < STEPS:
        version, _ = rankwire.fetch("weights", newer_than=version, into=model.state_dict())
        print(f"generation {rankwire.generation()}: fetched version {version}")
        if version >= FATAL_VERSION and rankwire.me().rank == 2 and rankwire.generation() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


torch.set_num_threads(1)
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
model.generation_config.pad_token_id = tokenizer.eos_token_id
untrained = generate()

rankwire.init()  # In a replacement, it returns when the others regroup.
world_size = len(rankwire.workers())
is_trainer = rankwire.me().rank == 0
if is_trainer:
    train()
else:
    follow()
text = generate()
print(f"generates {text!r}")

while True:
    try:
        texts = rankwire.all_gather(text)
        break
    except rankwire.WorkerLost:
        rankwire.regroup(min_workers=world_size)
rankwire.shutdown()
if text == untrained or texts != [text] * world_size:
    sys.exit(f"expected one new text, but got {texts}")
if is_trainer:
    print(f"all {len(texts) - 1} workers agree with the trainer; untrained, it was {untrained!r}")
