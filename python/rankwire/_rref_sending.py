"""Sending remote references in a call's request or reply.

Such a message is an envelope: a list of its references, and the pickle. Its sender keeps the
references until the call completes, or until the caller no longer awaits the reply. Its receiver
asks the owners for holds before it reads the pickle. If an object is gone by then, the sender has
died or given up the call, and reading fails. So nobody gets a reference to a freed object.
"""

from __future__ import annotations

import contextlib
import contextvars
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankwire import _native, _rref_counting
from rankwire._errors import Error, SerializationError, Timeout
from rankwire._pickling import Failure
from rankwire._rref_counting import Handle, Hold, Key, Owned, Tracker

if TYPE_CHECKING:
    from typing_extensions import Buffer

# A reference on the wire: its key, its owner and the owner's token, and its failure.
_Entry = tuple[Key, str, int | None, Failure | None]

# The seconds between requests for a hold on an object that has not been created yet. Hundreds of
# handlers may be asking, and at a higher rate they starve the calls that they wait for.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 1.0
_ATTEMPTS = 5

_opened: contextvars.ContextVar[list[Handle]] = contextvars.ContextVar("opened")


class _Envelope:
    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, self._contents


def pack(
    data: bytes,
    buffers: list[pickle.PickleBuffer],
    references: list[Any],
    what: str,
    answering: _native.Call | None,
) -> bytes:
    """Returns the pickle of an envelope around `data`. It has the same out-of-band buffers."""
    tracker = _rref_counting.current()
    handles: list[Handle] = [each._handle for each in references]
    if any(each.tracker is not tracker for each in handles):
        raise SerializationError(
            f"cannot pickle {what}: a reference in it is from before the last shutdown()"
        )
    entries = [
        (each.key, each.owner, each.owner_token, getattr(each, "failure", None)) for each in handles
    ]
    if answering is not None:
        tracker.pin(answering.caller()[0] or "", answering.number(), handles)
    envelope = _Envelope(tracker.name, entries, data, buffers)
    return pickle.dumps(envelope, protocol=5, buffer_callback=lambda _: False)


def add_reference(reference: object, references: list[object]) -> Any:
    """Pickles an `RRef` as its index in the message's list. An `Actor` pickles itself."""
    if not hasattr(reference, "_handle"):
        return NotImplemented
    references.append(reference)
    return _attach, (type(reference), len(references) - 1)


def _attach(kind: Any, index: int) -> Any:
    """Unpickles the reference at `index` in the envelope that is being opened."""
    reference = object.__new__(kind)
    reference._handle = _opened.get()[index]
    return reference


def _open(sender: str, entries: list[_Entry], data: bytes, buffers: list[Buffer]) -> Any:
    token = _opened.set(_acquire(_rref_counting.current(), sender, entries))
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _opened.reset(token)


def _acquire(tracker: Tracker, sender: str, entries: list[_Entry]) -> list[Handle]:
    handles: dict[Key, Handle] = {}
    wanted: defaultdict[str, list[Hold]] = defaultdict(list)
    for key, owner, owner_token, failure in entries:
        handle = handles.get(key) or tracker.handles.get(key)
        if handle is None:
            handle = Hold(tracker, owner, key)
            handle.owner_token, handle.failure = owner_token, failure
            if failure is None:
                wanted[owner].append(handle)
        handles[key] = handle
    for owner, holds in wanted.items():
        _claim(tracker, sender, owner, holds)
        for hold in holds:
            if hold.failure is None:
                # If we own the object, and it was created meanwhile, this finds its `Owned`.
                handles[hold.key] = tracker.handles.setdefault(hold.key, hold)
    return [handles[entry[0]] for entry in entries]


def _claim(tracker: Tracker, sender: str, owner: str, holds: list[Hold]) -> None:
    """Returns once each of `holds` is granted, or has a failure."""
    pause = _FIRST_PAUSE
    while holds := _request_holds(tracker, owner, holds):
        # Only the worker that asked for an object can send a reference without the owner's token.
        # It knows whether the object is still to come.
        unconfirmed = all(each.owner_token is None for each in holds)
        keys = [each.key for each in holds]
        states = (
            call_with_retries(tracker, sender, _creations, (keys, pause)) if unconfirmed else None
        )
        if states is None:
            raise tracker.lost(sender, "which sent a reference, went before it was handed over")
        for hold, (owner_token, failure) in zip(holds, states, strict=True):
            hold.owner_token, hold.failure = owner_token, failure
        holds = [each for each in holds if each.failure is None]
        pause = min(2 * pause, _LONGEST_PAUSE)


def _request_holds(tracker: Tracker, owner: str, holds: list[Hold]) -> list[Hold]:
    """Asks the owner to count these holds. Returns those for which it has no object."""
    if not holds:
        return []
    claims = [(each.key, each.number) for each in holds]
    try:
        token, missing = call_with_retries(
            tracker, owner, _grant, (tracker.name, tracker.token, claims)
        )
    except Error as error:
        if isinstance(error, Timeout):
            raise
        # The rest of the message is good, and a use of the reference will say what is wrong.
        for hold in holds:
            hold.fail(error)
        return []
    for hold in holds:
        if hold.owner_token not in {None, token}:
            hold.fail(tracker.lost(owner, "which owned the object, has been replaced"))
        elif hold.number not in missing:
            hold.owner_token = token
    return [each for each in holds if each.number in missing and each.failure is None]


def call_with_retries(
    tracker: Tracker,
    worker: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    timeout: float | None = None,
    label: str | None = None,
) -> Any:
    """Makes a call that is safe to repeat, and repeats it after a regroup or a broken connection.

    One with a `label` is made for the program. One without is internal.
    """
    attempts = 0
    while True:
        try:
            call = worker, function, args, None, timeout, label or function
            return tracker.session.agent.call(*call, True, False, label is None)
        except Error as error:
            if tracker.has_departed(worker, error):
                raise tracker.lost(worker) from None
            attempts += 1
            if error.code not in {"ABORTED", "UNAVAILABLE"} or attempts == _ATTEMPTS:
                raise
        time.sleep(_rref_counting.TICK * attempts)


def _grant(name: str, token: int, claims: list[tuple[Key, int]]) -> tuple[int, set[int]]:
    """Runs on the owner. Returns its token, and the holds for which it has no object."""
    tracker = _rref_counting.current()
    missing = set()
    for key, number in claims:
        owned = tracker.handles.get(key)
        if isinstance(owned, Owned):
            tracker.grant(name, token, number, owned)
        else:
            missing.add(number)
    return tracker.token, missing


def _creations(keys: list[Key], pause: float) -> list[tuple[int | None, Failure | None]] | None:
    """Returns each object's owner token and failure so far, or None if we have dropped one."""
    handles = _rref_counting.current().handles
    holds = [each for each in map(handles.get, keys) if isinstance(each, Hold)]
    if len(holds) < len(keys):
        return None
    with contextlib.suppress(Timeout):
        for hold in holds:
            hold.await_creation(pause)
    return [(each.owner_token, each.failure) for each in holds]
