"""NCCL ids, and communicators that do not hang on a dead rank.

A ring is identified by its `ring_id`, its `ranks` and its `root`, and every member must give the
same. `ranks` lists the members in the ring's order, and by default is the whole job. `root` is the
rank of the job that makes the ids, and by default is the first member. With `group`, those are
the ranks of this worker's named group, whose ring ids are its own.

NCCL is the copy that the process has loaded, or else that of the package ``nvidia.nccl``, which
PyTorch uses, or else ``libnccl.so.2``. Its own traffic is not protected by Rankwire's TLS.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import importlib.util
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, SupportsIndex

from rankwire import _process_state
from rankwire._groups import Group, agent_of

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["Communicator", "Stream", "share_ids", "unique_ids"]

_SONAME = "libnccl.so.2"


class Stream(Protocol):
    """An object that has a ``cudaStream_t``, such as a ``torch.cuda.Stream``."""

    @property
    def cuda_stream(self) -> int:
        """Its address."""


@functools.cache
def _prefer_packaged_nccl() -> None:
    """A process has one libnccl.so.2, and a later ``import torch`` fails on an older one."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
        return
    with contextlib.suppress(ImportError, OSError):
        package = importlib.util.find_spec("nvidia.nccl")
        if package is not None and package.submodule_search_locations:
            ctypes.CDLL(str(Path(package.submodule_search_locations[0], "lib", _SONAME)))


def _ring(
    ring_id: int, ranks: Iterable[int] | None, root: int | None
) -> tuple[int, bytes | None, int]:
    if root is not None and root < 0:
        raise ValueError(f"the root is {root}: give a rank of the job, or None")
    members = None if ranks is None else array.array("i", list(ranks)).tobytes()
    return ring_id, members, -1 if root is None else root


def unique_ids(
    ring_id: int = 0,
    count: int = 1,
    *,
    ranks: Iterable[int] | None = None,
    root: int | None = None,
    group: Group | str | None = None,
    timeout: float | None = None,
) -> list[bytes]:
    """Returns the same `count` new ``ncclUniqueId`` on every member. It needs no GPU.

    Each is good for one communicator. Members may set up their rings in different orders, and the
    root waits for nobody. `timeout` is in seconds; by default, the join timeout.

    Raises:
        ConfigError: There is no NCCL library.
        WorkerLost: A member is gone.
        Timeout: The root has not begun. The call may be made again.
    """
    agent, ring = agent_of(group), _ring(ring_id, ranks, root)
    if count < 1:
        raise ValueError(f"the count is {count}: ask for one id or more")
    _prefer_packaged_nccl()
    return agent.unique_ids(ring, count, _process_state.seconds(timeout))


def share_ids(
    ids: Iterable[Buffer] | None,
    ring_id: int = 0,
    *,
    ranks: Iterable[int] | None = None,
    root: int | None = None,
    group: Group | str | None = None,
    timeout: float | None = None,
) -> list[bytes]:
    """Returns the root's `ids` on every member, for another vendor's library. It needs no NCCL.

    They are at most 1024, of any size. The other members may give None. It waits and fails as
    `unique_ids` does.
    """
    own = [] if ids is None else list(ids)
    ring = _ring(ring_id, ranks, root)
    return agent_of(group).share_ids(ring, own, _process_state.seconds(timeout))


class Communicator:
    """A non-blocking NCCL communicator, and a thread that watches it.

    It breaks when a member is lost, when NCCL reports an asynchronous error, when a member's wait
    on it times out or is interrupted, or when an operation lacks a member that has closed its own.
    Its kernels are then stopped, which leaves their results undefined, and its methods raise the
    cause until `renew`.

    It stays open until `close`, the end of its ``with`` block, or the end of this worker. A forked
    child cannot use it.
    """

    def __init__(
        self,
        ring_id: int = 0,
        *,
        ranks: Iterable[int] | None = None,
        root: int | None = None,
        group: Group | str | None = None,
        device: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Returns when it is ready on every member. If one fails, all do, and may try again.

        Args:
            ring_id: To set up several rings in different orders, give each a thread.
            ranks: The members, in the ring's order; by default, the whole job.
            root: The rank that makes the id; by default, the first member.
            group: The group whose ranks those are; by default, the whole job.
            device: A CUDA ordinal; by default, ``init(cuda_device=)`` or else the local rank's.
            timeout: Seconds; by default, the join timeout.

        Raises:
            ConfigError: NCCL 2.27 or later, the driver or the device is missing.
            WorkerLost: A member is gone.
            Timeout: Its ``ranks`` were not ready.
        """
        self._session = session = _process_state.current()
        ring = _ring(ring_id, ranks, root)
        if device is None:
            device = -1 if session.cuda_device is None else session.cuda_device
        elif operator.index(device) < 0:
            raise ValueError(f"the device is {device}: give a CUDA ordinal, or None")
        _prefer_packaged_nccl()
        agent = agent_of(group)
        self._comm, self._place = agent.comm(ring, device, _process_state.seconds(timeout))
        session.communicators[self._comm] = ring_id, agent is session.agent
        if _process_state.peek() is not session:  # Another thread has ended it meanwhile.
            self.close()

    @property
    def rank(self) -> int:
        """This worker's place in the ring."""
        return self._place[0]

    @property
    def size(self) -> int:
        """The number of members."""
        return self._place[1]

    @property
    def device(self) -> int:
        """The CUDA ordinal."""
        return self._place[2]

    @contextlib.contextmanager
    def handle(self, timeout: float | None = None) -> Iterator[int]:
        """Lends this thread the ``ncclComm_t``, for one NCCL call or one group of them.

        Another thread waits for it. A call may return ``ncclInProgress``: the end of the block
        waits until its work is on its stream, for `timeout` seconds; by default, the call timeout.
        Do not destroy the handle, keep it, or wait for a stream inside the block.
        """
        span = _process_state.seconds(timeout)
        pointer = self._comm.acquire()
        try:
            yield pointer
        finally:
            self._comm.release(span)

    def wait(self, stream: SupportsIndex | Stream = 0, timeout: float | None = None) -> None:
        """Waits for the work on a stream. If it returns, the results are good.

        Args:
            stream: A ``cudaStream_t``, or a stream of PyTorch or Paddle; 0 is the default stream.
            timeout: Seconds; by default, the call timeout.

        Raises:
            WorkerLost: A member is gone: `rankwire.regroup`, and then `renew`.
            Timeout: The time ran out, which breaks the communicator on every member.
        """
        address = getattr(getattr(stream, "stream_base", stream), "cuda_stream", stream)
        if not isinstance(address, SupportsIndex):
            raise TypeError(f"a stream is an int or has a cuda_stream, unlike {stream!r}")
        self._comm.wait(operator.index(address), _process_state.seconds(timeout))

    def check(self) -> None:
        """As `wait`, for the work that has finished. Call it after any other wait for a stream."""
        self._comm.check()

    def renew(self, timeout: float | None = None) -> None:
        """Replaces it, broken or not, with one for the current generation. Every member calls it.

        A ring of the whole job takes all of its workers, and any other keeps those that are still
        there, so read `rank` and `size` again. A worker that has just joined makes a
        `Communicator` instead. Other threads must have left `handle` and `wait`.
        """
        self._place = self._comm.renew(_process_state.seconds(timeout))

    def close(self) -> None:
        """Lets the operations that were started finish, for the heartbeat timeout, and frees it.

        Other threads' waits on it are interrupted. A handle that is lent stays good until the end
        of its block. A second call does nothing.
        """
        self._session.communicators.pop(self._comm, None)
        self._comm.close()

    def __enter__(self) -> Self:
        """Returns this communicator."""
        return self

    def __exit__(self, *_: object) -> None:
        """Closes it."""
        self.close()
