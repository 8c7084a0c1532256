"""Distributed reference counting for `RRef`. _rref_sending.py sends references in calls.

An owner keeps an object's `Owned` alive for each `Hold` that another worker has told it of.
Python's own counting does the rest, at both ends. Calls may arrive out of order, so every message
here says only what stays true for ever: that a hold has ended, that a reply is no longer awaited,
or that a process is gone.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import queue
import secrets
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rankwire import _native, _pickling, _process_state
from rankwire._errors import Error, from_status
from rankwire._pickling import Failure
from rankwire._workers import WorkerInfo

# An object's id in the job: the token of the tracker that asked for it, and a number from there.
Key = tuple[int, int]
# An object, or else why there is none.
Outcome = tuple[Any, Failure | None]

# The seconds for which updates are gathered, and the most of each kind that one message takes.
TICK = 0.01
_BATCH = 4096
_GONE = ("LOST", "COMPLETED")


class Owned:
    """An object, at its owner."""

    def __init__(self, tracker: Tracker, key: Key) -> None:
        self.tracker = tracker
        self.key = key
        self.owner = tracker.name
        self.owner_token = tracker.token
        self.outcome: concurrent.futures.Future[Outcome] = concurrent.futures.Future()

    def finish(self, value: object, error: BaseException | None) -> None:
        failure = None if error is None else _pickling.failure(error, self.owner)
        # A worker that asks itself for an object may have timed out first.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.outcome.set_result((value, failure))


class Hold:
    """A worker's hold on another's object.

    Attributes:
        owner_token: None until the owner is known to have the object.
        creation: The call that makes the object, on the worker that made it, until it completes.
        failure: Why the object is out of reach.
    """

    def __init__(self, tracker: Tracker, owner: str, key: Key | None = None) -> None:
        self.tracker = tracker
        self.owner = owner
        self.number = next(tracker.numbers)
        self.key = key or (tracker.token, self.number)
        self.owner_token: int | None = None
        self.creation: concurrent.futures.Future[int] | None = None
        self.failure: Failure | None = None
        tracker.live.add(self.number)

    def __del__(self) -> None:
        # This runs on any thread and under any lock, so it takes none.
        self.tracker.live.discard(self.number)
        self.tracker.updates.put((self.owner, _Peer.drop, self.number))

    def fail(self, error: BaseException) -> None:
        self.failure = _pickling.failure(error, self.tracker.name)

    def created(self, creation: concurrent.futures.Future[int]) -> None:
        error = creation.exception()
        if error is None:
            self.owner_token = creation.result()
        elif self.tracker.has_departed(self.owner, error):
            self.fail(self.tracker.lost(self.owner))
        else:
            self.fail(error)
        self.creation = None

    def await_creation(self, timeout: float | None) -> None:
        creation = self.creation
        if creation is not None:
            creation.exception(timeout)
            self.created(creation)  # Its callback may not have run yet.


Handle = Owned | Hold


@dataclass
class _Peer:
    """What the next message to one worker must cover. Only the tracker's thread uses it."""

    drops: list[int] = field(default_factory=list)  # Our holds on its objects that have ended.
    unverified: list[tuple[int, int]] = field(default_factory=list)  # Its new holds, by token.
    pins: list[tuple[int, list[Handle]]] = field(default_factory=list)  # By the call's number.
    needs_probe: bool = False  # The table has said that it is gone.
    busy: bool = False  # A message to it is in flight.

    def drop(self, number: int) -> None:
        self.drops.append(number)

    def verify(self, hold: tuple[int, int]) -> None:
        self.unverified.append(hold)

    def pin(self, pinned: tuple[int, list[Handle]]) -> None:
        self.pins.append(pinned)

    def probe(self, _: None) -> None:
        self.needs_probe = True

    def resume(self, left: _Peer) -> None:
        self.drops += left.drops
        self.unverified += left.unverified
        self.pins += left.pins
        self.needs_probe |= left.needs_probe
        self.busy = False

    def is_due(self) -> bool:
        return bool(self.drops or self.unverified or self.pins or self.needs_probe)

    def take(self) -> _Peer:
        batch = _Peer(
            self.drops[:_BATCH], self.unverified[:_BATCH], self.pins[:_BATCH], self.needs_probe
        )
        del self.drops[:_BATCH], self.unverified[:_BATCH], self.pins[:_BATCH]
        self.needs_probe, self.busy = False, True
        return batch


# A worker's name, a method of `_Peer`, and its argument.
_Update = tuple[str, Callable[[_Peer, Any], None], Any]


class Tracker:
    """One session's references. Its token tells it from any other worker of the same name."""

    def __init__(self, session: _process_state.Session) -> None:
        self.session = session
        self.name = session.agent.worker()[0]
        self.token = secrets.randbits(63)
        self.numbers = itertools.count()
        self.handles: weakref.WeakValueDictionary[Key, Handle] = weakref.WeakValueDictionary()
        self.live: set[int] = set()  # The numbers of this worker's holds.
        self.updates: queue.SimpleQueue[_Update | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._peers: defaultdict[str, _Peer] = defaultdict(_Peer)
        # The others' holds, by name, token and number. No object is released under the lock, since
        # its destructor is the program's code.
        self._holds: dict[str, dict[int, dict[int, Owned]]] = {}
        self._lock = threading.Lock()
        session.agent.watch(self._changed)
        self._thread = threading.Thread(target=self._run, name="rankwire-references", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self.updates.put(None)
        self._thread.join(1)
        with self._lock:
            holds, self._holds = self._holds, {}
        holds.clear()

    def worker(self, name: str) -> WorkerInfo:
        try:
            return WorkerInfo(*self.session.agent.worker(name))
        except Error as error:
            if error.code != "NOT_FOUND":
                raise
            return WorkerInfo(name, -1, "", 0, "LOST")

    def is_gone(self, name: str) -> bool:
        return self.worker(name).state in _GONE

    def lost(self, name: str, how: str = "which a remote reference needs, is gone") -> Error:
        rank = self.worker(name).rank
        return from_status("WORKER_LOST", f'worker "{name}", {how}', (rank,) if rank >= 0 else ())

    def has_departed(self, name: str, error: BaseException) -> bool:
        """Whether a call failed because its worker has left, or been regrouped away."""
        with contextlib.suppress(Error):  # The agent has shut down.
            ambiguous = getattr(error, "code", None) in {"NOT_FOUND", "UNAVAILABLE"}
            return ambiguous and self.is_gone(name)
        return False

    def new_owned(self, key: Key | None = None) -> Owned:
        owned = Owned(self, key or (self.token, next(self.numbers)))
        self.handles[owned.key] = owned
        return owned

    def grant(self, name: str, token: int, number: int, owned: Owned) -> None:
        with self._lock:
            self._holds.setdefault(name, {}).setdefault(token, {})[number] = owned
        # The hold may have ended, or its worker died, before this request for it arrived.
        self.updates.put((name, _Peer.verify, (token, number)))

    def revoke(self, name: str, token: int, numbers: list[int] | None = None) -> None:
        """Ends these holds of a worker, or all."""
        with self._lock:
            tokens = self._holds.get(name, {})
            held = tokens.get(token, {})
            ended = [held.pop(each, None) for each in (list(held) if numbers is None else numbers)]
            if not held:
                tokens.pop(token, None)
        ended.clear()

    def pin(self, caller: str, call: int, handles: list[Handle]) -> None:
        """Keeps `handles` for as long as `caller` may yet read the reply to this call."""
        self.updates.put((caller, _Peer.pin, (call, handles)))

    def _changed(self, row: tuple[str, int, str, int, str, str | None], _: str) -> None:
        # A replacement may have the name by now, and only a call can tell.
        if row[4] in _GONE:
            self.updates.put((row[0], _Peer.probe, None))

    def _run(self) -> None:
        # It sends nothing without an update, since a shutdown waits for a pause in all calls.
        while not self._closed.is_set():  # The last batch may have taken the wake-up of `close`.
            self._apply(self.updates.get())
            if self._closed.wait(TICK):
                break
            for _ in range(self.updates.qsize()):
                self._apply(self.updates.get())
            for name in list(self._peers):
                self._send(name)
        self._peers.clear()
        while not self.updates.empty():
            self.updates.get()

    def _apply(self, update: _Update | None) -> None:
        if update is not None:
            name, apply, item = update
            apply(self._peers[name], item)

    def _send(self, name: str) -> None:
        peer = self._peers[name]
        if peer.busy:
            return
        if not peer.is_due():
            del self._peers[name]
            return
        batch = peer.take()
        with self._lock:
            tokens = list(self._holds.get(name, ()))  # Any but the callee's is an older worker's.
        calls = [call for call, _ in batch.pins]
        args = (self.name, self.token, batch.drops, batch.unverified, calls)
        try:
            future = self.session.agent.start_call(
                name, _reconcile, args, None, None, _reconcile, True, False, True
            )
        except Error as error:
            self._failed(name, tokens, batch, error)
        else:
            future.add_done_callback(functools.partial(self._answered, name, tokens, batch))

    def _answered(
        self, name: str, tokens: list[int], batch: _Peer, future: concurrent.futures.Future[Any]
    ) -> None:
        error = future.exception()
        if error is not None:
            self._failed(name, tokens, batch, error)
            return
        token, ended, awaited = future.result()
        self.revoke(name, token, ended)
        for replaced in set(tokens) - {token}:
            self.revoke(name, replaced)
        pins, batch.pins = batch.pins, []
        self.updates.put(
            (name, _Peer.resume, _Peer(pins=[pin for pin in pins if pin[0] in awaited]))
        )

    def _failed(self, name: str, tokens: list[int], batch: _Peer, error: BaseException) -> None:
        try:
            gone = self.is_gone(name)
        except Error:  # The agent has shut down.
            return
        for token in tokens if gone else ():
            self.revoke(name, token)
        give_up = gone or getattr(error, "code", None) == "PERMISSION_DENIED"
        self.updates.put((name, _Peer.resume, _Peer() if give_up else batch))

    def counts(self) -> dict[str, int]:
        """Returns how many objects this worker owns, holds, and keeps for replies in flight."""
        handles = [each() for each in self.handles.valuerefs()]
        return {
            "owned": sum(isinstance(each, Owned) for each in handles),
            "held": len(self.live),
            "pinned": sum(len(peer.pins) for peer in list(self._peers.values())),
        }


def _reconcile(
    name: str, token: int, drops: list[int], unverified: list[tuple[int, int]], calls: list[int]
) -> tuple[int, list[int], set[int]]:
    """Returns our token, the `unverified` holds that have ended, and the `calls` that we await."""
    tracker = current()
    tracker.revoke(name, token, drops)
    awaited = _native.AWAITED.intersection(calls)
    if awaited:
        # A future that is kept and never read would have its callee asking for ever.
        _native.read_replies(awaited)
    ended = [
        number for of, number in unverified if of == tracker.token and number not in tracker.live
    ]
    return tracker.token, ended, awaited & _native.AWAITED


def current() -> Tracker:
    """Returns the session's tracker, which starts with the first use."""
    return _process_state.current().part(Tracker)
