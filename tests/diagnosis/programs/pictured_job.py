"""The job in docs/dashboard.png. One rank crashes and is replaced, and later another hangs."""

import os
import queue
import time

import rankwire

first_start = os.environ["RANKWIRE_RESTART_COUNT"] == "0"


def read_shard():
    return queue.SimpleQueue().get()


def next_batch(step):
    if step == 12 and rankwire.me().rank == 2 and first_start:
        os._exit(1)
    if step == 40 and rankwire.me().rank == 5:
        return read_shard()
    return time.sleep(0.1)


def train(first_step):
    for step in range(first_step, 1000):
        try:
            rankwire.all_gather(next_batch(step))
        except rankwire.WorkerLost:
            rankwire.regroup(min_workers=int(os.environ["WORLD_SIZE"]))
        rankwire.progress(step)


rankwire.init()
train(0 if first_start else 13)
