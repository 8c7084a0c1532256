"""What a worker keeps of its last commits, and how the workers choose one after a loss."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rankwire.torch._copies import Copies, Owner, Pickled
from rankwire.torch._items import Values


class Mode(enum.Enum):
    """How the weights of the last commit are kept. All ranks have the same."""

    UNKNOWN = enum.auto()  # Nothing has been committed.
    # Nowhere but in the model and the optimizer. That needs a step in which nothing can fail, and
    # no rank's own state changes, from the optimizer's step to the commit.
    IN_PLACE = enum.auto()
    COPIED = enum.auto()  # Each rank has a copy.
    TRIAL = enum.auto()  # As COPIED, until an optimizer's step shows whether IN_PLACE would do.
    SHARDED = enum.auto()  # They differ between the ranks, and so are part of each one's own state.


class Commit(NamedTuple):
    step: int
    size: int
    mode: Mode
    settings: Pickled


@dataclass
class History:
    """Commits are numbered, since a program may set its step as it likes."""

    copies: Copies
    # The state before the first step, which every worker makes for itself; None once it is stale.
    initial: Pickled | None
    initial_step: int
    number: int = 0
    commits: dict[int, Commit] = field(default_factory=dict)
    # Those of commit `number`; or None if they are lost, or only in the items.
    weights: Values | None = None

    @property
    def mode(self) -> Mode:
        return self.commits[self.number].mode if self.number in self.commits else Mode.UNKNOWN

    def keep_only(self, number: int) -> None:
        """Every rank's copy of that commit is on its peers."""
        self.commits = {each: commit for each, commit in self.commits.items() if each >= number}
        self.copies.keep_only(number)
        if number in self.commits:
            self.initial = None


class Offer(NamedTuple):
    """What one worker has. Each tells all the others."""

    name: str
    function: str
    initial_step: int | None
    checkpoint: Path | None
    commits: dict[int, tuple[int, Mode]]  # Each one's size and mode.
    weights: int | None
    copies: dict[tuple[int, Owner], int]


class Source(NamedTuple):
    owner: Owner
    holder: str
    parts: int


class Choice(NamedTuple):
    number: int
    root: int  # The rank that has its settings, and its weights unless they are sharded.
    own: list[Source | None]  # For each rank; None if it is new, or its copies are lost.


def choose(offers: Sequence[Offer]) -> Choice | None:
    """Returns the newest commit that all can go on from."""
    commits = {number: about for each in offers for number, about in each.commits.items()}
    for number, (size, mode) in sorted(commits.items(), reverse=True):
        held = [
            Source(owner, each.name, parts)
            for each in offers
            for (of, owner), parts in each.copies.items()
            if of == number
        ]
        if size == len(offers):
            by_rank = {each.owner.rank: each for each in held}
            own = [by_rank.get(rank) for rank in range(size)]
        else:
            by_name = {each.owner.name: each for each in held}
            own = [by_name.get(each.name) for each in offers]
        if mode is Mode.SHARDED:
            whole = size == len(offers) and None not in own
            roots = [rank for rank, each in enumerate(offers) if whole and number in each.commits]
        else:
            roots = [rank for rank, each in enumerate(offers) if each.weights == number]
        if roots and any(own):
            return Choice(number, roots[0], own)
    return None
