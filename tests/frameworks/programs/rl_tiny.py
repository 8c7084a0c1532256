"""Runs examples/rl.py on a tiny model, in workers that are forked after one import of transformers.

The trainers report the lines that they print. At one step rollout1 is killed, and at a later one a
newcomer takes its name.
"""

import faulthandler
import multiprocessing
import os
import runpy
import signal
import sys
import time

import torch
import torch._dynamo  # An optimizer imports it, which takes each trainer a second.
from reporting import report
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import rankwire.torch

EXAMPLE, STEPS, KILL_STEP, ADD_STEP = sys.argv[1], *map(int, sys.argv[2:])
WORDS = [
    "The",
    "movie",
    "was",
    "really",
    "good",
    "great",
    "fun",
    "bad",
    "dull",
    "long",
    "slow",
    "loud",
    "and",
    "too",
    "not",
    "so",
]
GROUPS = ["trainer"] * 2 + ["rollout"] * 3
VICTIM, WAIT_LIMIT = 3, 100

forking = multiprocessing.get_context("fork")
steps, steps_end = forking.Pipe()


def make_model(folder):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "so"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 128, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder)  # For its imports.


def work(group, rank=None):
    faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True)
    lines = []

    def record(line):
        """These steps take milliseconds, so the run could be over before an event had happened."""
        lines.append(line)
        awaited = {KILL_STEP: "LOST", ADD_STEP: "RUNNING"}
        if rank == 0 and len(lines) in awaited:
            steps_end.send(len(lines))
            while rankwire.worker("rollout1").state != awaited[len(lines)]:
                time.sleep(0.01)

    os.environ.update(RANKWIRE_GROUP=group, RANKWIRE_MASTER="127.0.0.1:7000")
    if rank is not None:
        os.environ.update(RANKWIRE_RANK=str(rank), RANKWIRE_WORLD_SIZE=str(len(GROUPS)))
    sys.argv = [EXAMPLE, "model", str(STEPS)]
    runpy.run_path(EXAMPLE, {"print": record}, "__main__")
    if group == "trainer":
        report(rank, lines)


def fork(*args):
    process = forking.Process(target=work, args=args, daemon=True)
    process.start()
    return process


torch.set_num_threads(1)
make_model("model")
workers = [fork(group, rank) for rank, group in enumerate(GROUPS)]
assert steps.poll(WAIT_LIMIT) and steps.recv() == KILL_STEP
workers[VICTIM].kill()
assert steps.poll(WAIT_LIMIT) and steps.recv() == ADD_STEP
workers.append(fork("rollout"))
for each in workers:
    each.join()
statuses = [each.exitcode for each in workers]
assert statuses == [0, 0, 0, -signal.SIGKILL, 0, 0], statuses
