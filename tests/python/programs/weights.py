"""Values for snapshots that follow from a seed, so that whoever gets one can check every byte."""

import functools
import os
import random
from contextlib import suppress
from pathlib import Path

import numpy as np

KIB = 1 << 10
MIB = 1 << 20
# Around the sizes at which a segment gets pages of its own, and a second block.
SIZES = (0, 1, 5000, 128 * KIB - 1, 128 * KIB, 200_001, 256 * KIB, 256 * KIB + 1, 900_000)


@functools.cache
def _noise():
    return np.frombuffer(random.Random(0).randbytes(2 * MIB), np.uint8)


def layer(seed, size=MIB):
    """At most 1 MiB."""
    start = random.Random(seed).randrange(MIB)
    return _noise()[start : start + size].copy()


def model(seed, layers):
    return {f"layer{index}": layer(f"{seed} {index}") for index in range(layers)}


def same(left, right):
    return list(left) == list(right) and all(np.array_equal(left[key], right[key]) for key in left)


def evolve(seed):
    """Yields one dict again and again, having changed a little of it, or all, or its layout."""
    draw = random.Random(seed)
    value = {key: layer(key, draw.choice(SIZES)) for key in range(6)}
    while True:
        key = draw.choice(list(value))
        change = draw.choice(["byte"] * 4 + ["nothing", "layer", "size", "order", "all", "count"])
        if change == "byte" and value[key].size:
            value[key][draw.choice([0, -1, draw.randrange(value[key].size)])] ^= 1
        elif change == "size":
            value[key] = layer(draw.random(), draw.choice(SIZES))
        elif change == "order":
            value[key] = value.pop(key)
        elif change == "count" and len(value) > draw.randrange(3, 9):
            del value[key]
        elif change == "count":
            value[max(value) + 1] = layer(draw.random(), draw.choice(SIZES))
        for each in {"layer": [key], "all": value}.get(change, ()):
            value[each] = layer(draw.random(), value[each].size)
        yield value


def memory_files():
    """The bytes allocated in each memfd that this process has open, by its inode."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith("/memfd:rankwire-"):
                status = path.stat()
                found[status.st_ino] = status.st_blocks * 512
    return found
