"""PyTorch's all-gather. Unlike the job's, it takes any set of workers, and remote references."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import itertools
import math
import threading
from collections.abc import Iterable
from typing import Any

import rankwire
from rankwire import _process_state
from rankwire._rref_counting import Tracker
from rankwire.torch.rpc import _calls, _group
from rankwire.torch.rpc.constants import UNSET_RPC_TIMEOUT

# The names of the agents that take part, sorted.
_Members = tuple[str, ...]
# With how many all-gathers they have had before.
_Key = tuple[_Members, int]
# By each arrived worker's agent: its object, and its reply.
_Round = dict[str, tuple[object, concurrent.futures.Future[Any]]]


class _Rounds:
    """A session's all-gathers. The worker whose name sorts first collects each."""

    def __init__(self, session: _process_state.Session) -> None:
        self.numbers: dict[_Members, itertools.count[int]] = collections.defaultdict(
            itertools.count
        )
        self._session = session
        self._open: dict[_Key, _Round] = {}
        self._lock = threading.Lock()
        session.agent.watch(lambda row, _: self._changed(row[0], row[4]))

    def close(self) -> None:
        self._open.clear()

    def arrive(self, key: _Key, name: str, obj: object) -> rankwire.Deferred:
        reply: concurrent.futures.Future[Any] = concurrent.futures.Future()
        members, tracker = key[0], self._session.part(Tracker)
        with self._lock:
            arrived = self._open.setdefault(key, {})
            arrived[name] = obj, reply
            missing = [each for each in members if each not in arrived]
        if not missing:
            self._finish(key, "set_result", {each: arrived[each][0] for each in members})
        elif gone := next(filter(tracker.is_gone, missing), None):
            self._abandon(key, gone)
        return rankwire.Deferred(reply)

    def _changed(self, name: str, state: str) -> None:
        if state not in {"LOST", "COMPLETED"}:
            return
        for members in [each for each in self.numbers.copy() if name in each]:
            del self.numbers[members]  # The next worker of that name counts from 0.
        for key, arrived in self._open.copy().items():
            if name in key[0] and name not in arrived:
                self._abandon(key, name)

    def _abandon(self, key: _Key, gone: str) -> None:
        error = self._session.part(Tracker).lost(gone, "which an all-gather waits for, is gone")
        self._finish(key, "set_exception", error)

    def _finish(self, key: _Key, setter: str, outcome: object) -> None:
        with self._lock:
            arrived = self._open.pop(key, {})
        for name in sorted(arrived, reverse=True):  # This worker is last, since it may then exit.
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # It has timed out.
                getattr(arrived[name][1], setter)(outcome)


def _arrive(key: _Key, name: str, obj: object) -> rankwire.Deferred:
    return _process_state.current().part(_Rounds).arrive(key, name, obj)


def all_gather(
    obj: object, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Returns the `obj` of each of these workers, by name; by default, of all, with no timeout."""
    group, me = _group.current(), rankwire.me().name
    names = worker_names or [each.name for each in group.infos()]
    members = tuple(sorted({rankwire.worker(group.target(name)).name for name in names}))
    if me not in members:
        raise ValueError(f"worker_names is {worker_names!r}: include the caller's own name")
    key = members, next(_process_state.current().part(_Rounds).numbers[members])
    seconds = math.inf if timeout in (0, UNSET_RPC_TIMEOUT) else _process_state.seconds(timeout)
    objects = _calls._call_sync((members[0], _arrive, (key, me, obj), None, seconds, "_all_gather"))
    return {group.rpc_names.get(name, name): each for name, each in objects.items()}
