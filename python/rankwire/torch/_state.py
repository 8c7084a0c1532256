"""`State`: the objects and values that training goes on from after a loss."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwire import _process_state, _workers
from rankwire._shards import is_distributed
from rankwire.torch import _items
from rankwire.torch._items import Values

# An item with the names of the plain values that the function has replaced. Each may be a part of
# something else, such as a row of the data, so it is not restored in place. Nor is it on a
# replacement, which still has the first.
_REPLACED = "replaced values"


class Contents:
    """A state's items. The library uses this, so that a `State` has few names of its own."""

    def __init__(self) -> None:
        self.items: dict[str, Any] = {}
        # While the function of `resilient` runs: what makes a commit, the objects that the function
        # has assigned, and the restored values of those that it has yet to.
        self.commit: Callable[[], None] | None = None
        self.assigned: set[str] = set()
        self.unassigned: Values = {}

    def assign(self, name: str, item: object) -> None:
        _items.check(name, item)
        is_new = _items.unwrapped(self.items.get(name)) is not _items.unwrapped(item)
        self.items[name] = _items.unwrapped(item)
        if self.commit is not None and is_new and not _items.has_state_dict(item):
            self.items[_REPLACED] = tuple(sorted({*self.items.get(_REPLACED, ()), name}))
        if self.commit is not None and is_new and _items.has_state_dict(item):
            self.assigned.add(name)
            if name in self.unassigned:
                _items.load(self.items, name, self.unassigned[name])
            _items.load_options(self.items, self.unassigned)  # A new scheduler resets them.
            if _items.RANDOM in self.unassigned:  # To make the object may have drawn from them.
                _items.set_random_state(self.unassigned[_items.RANDOM])

    def restored(self) -> list[Any]:
        """Returns the items that have been restored since the last commit."""
        return [item for name, item in self.items.items() if name in self.unassigned]

    def check_sharded(self) -> bool:
        """Returns whether any item is sharded. Only those that the function has assigned may be."""
        items = self.items.items()
        sharded = [k for k, v in items if any(map(is_distributed, _items.parameters(v)))]
        for name in sharded:
            if name not in self.assigned:
                raise _process_state.misuse(
                    f"{name} is sharded over a process group, which a loss ends: make it anew "
                    f"inside the resilient function, and assign it to state.{name} there"
                )
        return bool(sharded)

    def drop_assigned(self) -> None:
        """They may belong to a process group that has ended."""
        for name in self.assigned:
            del self.items[name]
        self.assigned, self.unassigned = set(), {}

    def drop_others(self, values: Values) -> None:
        """Removes what was assigned after those values were taken."""
        for name in [each for each in self.items if each not in (*values, _REPLACED)]:
            del self.items[name]

    def restore(self, values: Values, *, resumed: bool = True) -> None:
        """`resumed` is False at the first step, where the function is to run as it first did."""
        loaded: dict[int, Any] = {}  # Two names may have one object now, and two in `values`.
        replaced = {*self.items.get(_REPLACED, ()), *values.get(_REPLACED, [()])[0]}
        present = {name: x for name, x in self.items.items() if name not in replaced}
        for name, saved in values.items():
            if name == _items.RANDOM:
                _items.set_random_state(saved)
            elif _items.is_plain(saved):
                item, value = present.get(name), saved[0]
                in_place = loaded.setdefault(id(item), value) is value
                self.items[name] = _items.load_plain(item, value) if in_place else value
            elif name in self.items:
                _items.load(self.items, name, saved)
        self.unassigned = values if resumed else {}


class State:
    """What training needs to go on after a loss. Give it to a function that is `resilient`.

    Each keyword becomes an attribute, and more can be assigned later. One that has ``state_dict``
    and ``load_state_dict`` is restored in place, and any other must be picklable. The random
    generators of Python, NumPy and PyTorch are always included.

    Args:
        step: The number of steps that have been committed.
        folder: Where to write checkpoints, which all workers must see. Training starts from the
            newest there when no worker has the state.
        checkpoint_interval: The seconds between them. One is also written on ``SIGTERM``.
        items: The model, the optimizer, and whatever else a step changes.
    """

    _contents: Contents
    _folder: Path | None
    _interval: float
    step: int

    def __init__(
        self,
        *,
        step: int = 0,
        folder: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 600,
        **items: Any,
    ) -> None:
        if not (isinstance(checkpoint_interval, int | float) and checkpoint_interval >= 0):
            raise ValueError(f"checkpoint_interval is {checkpoint_interval!r}: give seconds")
        if folder is not None and not os.fspath(folder):
            raise ValueError("folder is empty: give a path, or None for no checkpoints")
        path = None if folder is None else Path(folder).expanduser().absolute()
        vars(self).update(_contents=Contents(), _folder=path, _interval=checkpoint_interval)
        for name, item in {"step": step, **items}.items():
            setattr(self, name, item)

    def commit(self) -> None:
        """Ends a step, adds one to ``step``, and reports that as `rankwire.progress`.

        Every worker calls it, after the optimizer's step. After a loss, training goes on from here.
        """
        if self._contents.commit is not None:
            self._contents.commit()
            return
        self.step += 1
        if _process_state.peek() is not None:
            _workers.progress(self.step)

    def __getattr__(self, name: str) -> Any:
        """Returns an item."""
        try:
            return vars(self)["_contents"].items[name]
        except KeyError:
            raise AttributeError(f"the State has no item {name!r}") from None

    def __setattr__(self, name: str, item: Any) -> None:
        """Adds or replaces an item.

        Inside the function, a new object first gets the state that was committed under its name.
        """
        if name == "step":
            if not isinstance(item, int) or item < 0:
                raise ValueError(f"step is {item!r}: give a count")
            vars(self)["step"] = item
        elif name == "commit" or name.startswith("_") or not name.isidentifier():
            raise ValueError(f"an item of a State cannot be named {name!r}")
        else:
            self._contents.assign(name, item)

    def __repr__(self) -> str:
        """Names the items."""
        names = ", ".join(each for each in self._contents.items if each != _REPLACED)
        return f"<State at step {self.step} of {names or 'nothing'}>"
