"""Brings every worker of a new generation to the same commit."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from rankwire import _native, _process_state, _snapshots
from rankwire._errors import Error, from_status
from rankwire.torch import _checkpoints, _copies, _history, _items
from rankwire.torch._commits import Members
from rankwire.torch._history import Choice, Commit, History, Mode, Offer
from rankwire.torch._items import Values
from rankwire.torch._state import State


def _offer(state: State, history: History, members: Members, function: str) -> Offer:
    folder = state._folder if members.me.rank == 0 else None
    return Offer(
        members.me.name,
        function,
        None if history.initial is None else history.initial_step,
        None if folder is None else _checkpoints.newest(folder),
        {number: (each.size, each.mode) for number, each in history.commits.items()},
        None if history.weights is None else history.number,
        history.copies.sizes(),
    )


def _share_weights(
    history: History, members: Members, offers: Sequence[Offer], choice: Choice
) -> Commit:
    """Gives `history` the chosen commit, with its weights unless they are sharded."""
    group, number, is_root = members.group, choice.number, members.me.rank == choice.root
    sharded = offers[choice.root].commits[number][1] is Mode.SHARDED
    if is_root and not sharded and any(each.weights != number for each in offers):
        _snapshots.publish(members.snapshot, history.weights)
    own = history.commits.get(number)
    sent = own._replace(settings=list(map(bytes, own.settings))) if own else None
    commit: Commit = group.broadcast(
        sent if is_root else None, choice.root, name=members.collective
    )
    if not sharded and offers[members.me.rank].weights != number:
        history.weights = None
        *_, (segments,) = _process_state.current().agent.fetch(members.snapshot, 0, math.inf)
        history.weights = _copies.loads_on_host(segments)
    history.number, history.commits = number, {number: commit}
    return commit


def _own_values(history: History, members: Members, choice: Choice) -> Values:
    """A rank that has no copy starts from another's, with its own random generators."""
    own = choice.own[members.me.rank]
    source = own or choice.own[choice.root] or next(filter(None, choice.own))
    values = _copies.loads(history.copies.get(choice.number, *source))
    if own is None:
        del values[_items.RANDOM]
    return values


def _resume(
    state: State, history: History, members: Members, offers: Sequence[Offer], choice: Choice
) -> None:
    history.initial = None
    history.copies.keep_only(choice.number, choice.number)
    commit = _share_weights(history, members, offers, choice)
    own = _own_values(history, members, choice)
    own.setdefault(_items.RANDOM, _items.own({})[_items.RANDOM])
    # The ranks and their peers may have changed, so this is a commit of its own.
    number = choice.number + 1
    sending = history.copies.send(
        number, members.me, _copies.dumps(own), members.peers(commit.mode)
    )
    values = _items.merge(history.weights or {}, _copies.loads(commit.settings), own)
    state._contents.drop_others(values)
    state._contents.restore(values)
    state.step = commit.step
    for each in sending:
        each.wait()
    members.group.barrier(math.inf, name=members.collective)
    history.number, history.commits = number, {number: commit._replace(size=members.size)}
    history.keep_only(number)
    if members.me.rank == choice.root:
        with contextlib.suppress(Error):  # Nobody may have needed the weights.
            _snapshots.unpublish(members.snapshot)


def _start(state: State, history: History, members: Members, offers: Sequence[Offer]) -> None:
    """No worker has a commit that all can go on from."""
    steps, checkpoint = {each.initial_step for each in offers}, offers[0].checkpoint
    may_start = len(steps) == 1 and None not in steps
    history.number, history.commits, history.weights = 0, {}, None
    history.copies.keep_only(0, 0)
    if checkpoint and not (may_start and _checkpoints.step_of(checkpoint) <= history.initial_step):
        values = _checkpoints.load(checkpoint, members.me.rank, members.size)
        state._contents.restore(values)
        state.step = _checkpoints.step_of(checkpoint)
        if members.me.rank == 0:
            absent = ", ".join(each for each in state._contents.items if each not in values)
            lacks = f", which lacks {absent}" if absent else ""
            _native.warn(f"training starts from the checkpoint {checkpoint}{lacks}")
    elif may_start and history.initial is not None:
        values = _copies.loads(history.initial)
        state._contents.drop_others(values)
        state._contents.restore(values, resumed=False)
        state.step = history.initial_step
    else:
        raise from_status(
            "DATA_LOSS",
            "the workers that are left do not have the whole state of any commit: give State a "
            "folder, so that training can go on from a checkpoint",
        )


def recover(state: State, history: History, members: Members, function: str) -> bool:
    """Returns whether training goes on from a commit. If it fails, it can be run again."""
    offer = _offer(state, history, members, function)
    offers = members.group.all_gather(offer, name=members.collective)
    if other := next((each for each in offers if each.function != function), None):
        raise _process_state.misuse(
            f'worker "{other.name}" runs {other.function}, and this one {function}: put all of the '
            "training in one resilient function"
        )
    choice = _history.choose(offers)
    if choice is None:
        _start(state, history, members, offers)
    else:
        _resume(state, history, members, offers, choice)
    return choice is not None
