"""One of two workers on hosts of their own. Prints its sums, and the addresses of its listeners."""

import json
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import rankwire
import rankwire.torch

LISTENING = "0A"


def listeners():
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == LISTENING}


def total(group):
    ones = torch.ones(1)
    dist.all_reduce(ones, group=group)
    return int(ones)


rankwire.init(world_size=2, **json.loads(sys.argv[1]))
before = listeners()
rankwire.torch.init_process_group("gloo")
sums = [total(None), total(dist.new_group())]
addresses = {socket.inet_ntoa(bytes.fromhex(each[:8])[::-1]) for each in listeners() - before}
print(*sums, *addresses, flush=True)
rankwire.shutdown()
