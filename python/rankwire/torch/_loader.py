"""A data loader that knows its place in the epoch, whatever the number of workers."""

from __future__ import annotations

import hashlib
import os
import random
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

# A batch's seed, and its indices.
_Batch = tuple[int, list[int]]

_loaders: weakref.WeakSet[DataLoader] = weakref.WeakSet()


def rewind_all() -> None:
    """One that no `State` restores, such as an evaluation's, starts as a replacement's does."""
    for each in _loaders:
        each.load_state_dict({"epoch": 0, "position": 0})


def _seed_of(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])


def step_size(left: int, size: int, batch_size: int) -> int:
    """Returns how many of the samples that are `left` the next step takes, on all ranks together.

    Batch norm needs two, so if the last step would leave a rank fewer, the last two share evenly.
    """
    full = size * batch_size
    if left <= full:
        return left
    return full if left >= full + 2 * size or batch_size == 1 else (left + 1) // 2


class _Seeded(data.Dataset[Any]):
    """In a loader's process, what is random in a batch then does not depend on those before it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitems__(self, batch: _Batch) -> Any:
        seed, indices = batch
        if data.get_worker_info() is not None:
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed(seed)
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[each] for each in indices]


def _exit_at_sigterm_of(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


class _ProcessStart:
    """Runs in each of the loader's processes.

    A scheduler sends SIGTERM to those too. If the worker handles it, to write a checkpoint at the
    next commit, they must last until then.
    """

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users
        self.handling_parent: int | None = None

    def __call__(self, number: int) -> None:
        if (parent := self.handling_parent) is not None:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_exit_at_sigterm_of, args=(parent,), daemon=True).start()
        if self._users is not None:
            self._users(number)


class DataLoader:
    """Replaces PyTorch's ``DataLoader`` and ``DistributedSampler``, as an item of `State`.

    The ranks of the default process group share each epoch, and see each sample once, also if their
    number changes meanwhile. A loop over it goes on from where the last one stopped.

    Args:
        dataset: It has a length, and samples by index.
        batch_size: Of each rank.
        shuffle: Gives each epoch another order.
        drop_last: Leaves out the samples that do not fill a batch on every rank.
        seed: Of the order, and of the random generators in the loader's processes.
        options: Further keywords of PyTorch's, such as ``num_workers`` and ``collate_fn``.

    Attributes:
        epoch: How many epochs have ended.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("the dataset has no samples by index: use a loader with a state_dict")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size is {batch_size!r}: give a count of 1 or more")
        if taken := {"sampler", "batch_sampler", "generator", "in_order"} & options.keys():
            raise TypeError(f"this loader chooses the order itself: leave out {taken.pop()}")
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0
        self._shuffle, self._drop_last, self._seed = shuffle, drop_last, seed
        self._position = 0
        _loaders.add(self)
        self._batches = _Batches()
        self._start = _ProcessStart(options.pop("worker_init_fn", None))
        # With no generator of its own, each loop would draw from the process's.
        self._loader = data.DataLoader(
            _Seeded(dataset),
            batch_sampler=self._batches,
            generator=torch.Generator(),
            worker_init_fn=self._start,
            **options,
        )

    def _steps(self, start: int) -> Iterator[tuple[int, int]]:
        """The places in the epoch's order at which each step begins and ends."""
        count, size = len(self.dataset), dist.get_world_size() if dist.is_initialized() else 1
        full = size * self.batch_size
        while count - start >= (full if self._drop_last else 1):
            taken = full if self._drop_last else step_size(count - start, size, self.batch_size)
            yield start, start + taken
            start += taken

    def _own_batches(self, epoch: int, position: int) -> Iterator[_Batch]:
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        generator = torch.Generator().manual_seed(_seed_of(self._seed, epoch))
        count = len(self.dataset)
        order = (
            torch.randperm(count, generator=generator, device="cpu")
            if self._shuffle
            else torch.arange(count, device="cpu")
        )
        for start, end in self._steps(position):
            # Every rank must step, so with fewer samples left than ranks, some are repeated.
            first = start + rank % (end - start)
            yield _seed_of(self._seed, epoch, start, rank), order[first:end:size].tolist()

    def __iter__(self) -> Iterator[Any]:
        """Yields this rank's batches of the rest of the epoch, and then begins the next."""
        epoch, position = self.epoch, self._position
        self._batches.make = lambda: self._own_batches(epoch, position)
        handled = callable(signal.getsignal(signal.SIGTERM))
        self._start.handling_parent = os.getpid() if handled else None
        for (_, end), batch in zip(self._steps(position), self._loader, strict=True):
            self._position = end
            yield batch
        self.epoch, self._position = self.epoch + 1, 0

    def __len__(self) -> int:
        """Returns the steps of a whole epoch, with the present number of ranks."""
        return sum(1 for _ in self._steps(0))

    def state_dict(self) -> dict[str, int]:
        """Returns its place, which is the same on every rank."""
        return {"epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Has the next loop go on from that place."""
        self.epoch, self._position = state["epoch"], state["position"]


class _Batches:
    """The batch sampler of PyTorch's loader, which cannot be replaced."""

    make: Any

    def __iter__(self) -> Iterator[_Batch]:
        yield from self.make()
