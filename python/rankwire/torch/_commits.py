"""The commits of one run of a resilient function, which lasts for one generation.

Once in each step, every rank sends its own state to its peers, and then all meet. Only after that
may a rank overwrite its weights of the last commit. So after any loss, the survivors have the
weights of a commit of which every rank's own state can still be had.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwire import _native, _process_state, _workers
from rankwire._future import Future
from rankwire._groups import Group
from rankwire._shards import is_distributed
from rankwire.torch import _copies, _group_hooks, _items, _nccl
from rankwire.torch._checkpoints import Writer
from rankwire.torch._copies import Owner, Pickled
from rankwire.torch._history import Commit, History, Mode
from rankwire.torch._items import Values
from rankwire.torch._state import State

# A change of the parameters is looked for in this many of them, and this many elements of each.
_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 16, 8


class Members:
    """The workers of one generation."""

    def __init__(self, group: Group, agent: Any, collective: str) -> None:
        rows = agent.workers()
        self.group = group
        self.size = len(rows)
        self.me = Owner(group.rank, agent.worker()[0])
        self.collective = collective
        self.snapshot = f"torch.State of {group.name or 'the job'}"
        ranks = _copies.choose_peers([row[2] for row in rows], self.me.rank, 2)
        self._peers = [rows[rank][0] for rank in ranks]

    def peers(self, mode: Mode) -> list[str]:
        """Shards are large, so one peer keeps them."""
        return self._peers[:1] if mode is Mode.SHARDED else self._peers


class Request(enum.IntFlag):
    """What any rank can ask of all, for the end of this step."""

    COPY_WEIGHTS = enum.auto()
    LONGER_TRIAL = enum.auto()  # No optimizer has stepped, as when a gradient scaler skips a step.
    CHECKPOINT = enum.auto()
    LAST_CHECKPOINT = enum.auto()  # A worker is about to exit, so all wait until it is written.
    REGROUP = enum.auto()


class Regroup(BaseException):
    """Ends the function at a commit, to let a worker in. ``except Exception`` lets it pass."""


def _sample(tensor: Any) -> Any:
    """A few elements' bytes, on its device. It does not wait for a GPU."""
    if tensor.layout is not torch.strided or not tensor.numel() or is_distributed(tensor):
        return torch.empty(0)
    tensor = tensor.detach()
    dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    count = min(tensor.numel(), _SAMPLED_ELEMENTS) if dense else 1
    return (
        tensor.as_strided((count,), (tensor.numel() // count,))
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def _copy_weights(weights: Values, earlier: Values | None) -> Values:
    """To the host, and into the memory of the `earlier` copy where that fits."""
    reusable: dict[str, Any] = {}
    _items.map_leaves(earlier or {}, lambda leaf, path: reusable.setdefault(path, leaf))

    def copy(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        old = reusable.pop(path, None)
        fits = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (leaf.shape, leaf.dtype)
        return old.copy_(leaf) if fits else leaf.detach().to("cpu", copy=True)

    return dict(_items.map_leaves(weights, copy))


class Run:
    """`requests` says what this rank asks for now."""

    def __init__(
        self,
        state: State,
        history: History,
        members: Members,
        writer: Writer | None,
        requests: Callable[[], Request],
    ) -> None:
        self._state = state
        self._items = state._contents.items
        self._history = history
        self._members = members
        self._writer = writer
        self._requests = requests
        self._own_requests = Request(0)
        self._sending: list[Future[None]] = []
        self._copy: Values | None = None
        self._committing = False
        self._sampled: list[Any] = []
        self._samples: list[Any] = []
        self._parameters: set[int] = set()
        self._stepped: set[torch.optim.Optimizer] = set()  # In the first step.
        self.agreed = Request(0)
        # This rank's own state, as it was when an optimizer first stepped since the last commit.
        self._before_step: Pickled | None = None
        self._callback = torch.compiler.disable(self._before_optimizer_step)
        self._hook = register_optimizer_step_pre_hook(self._callback)

    def remove_hook(self) -> None:
        self._hook.remove()

    def _weights_have_changed(self) -> bool:
        pairs = zip(self._sampled, self._samples, strict=True)
        return not all(torch.equal(_sample(tensor), before) for tensor, before in pairs)

    def _find_parameters(self) -> None:
        modules = [each for each in self._items.values() if isinstance(each, torch.nn.Module)]
        lists = [_items.parameters(each) for each in modules]
        self._parameters = {id(each) for one in lists for each in one}
        self._sampled = [x for one in lists for x in one[:: len(one) // _SAMPLED_PARAMETERS + 1]]
        self._samples = [_sample(each) for each in self._sampled]

    def _send(self, own: Pickled, mode: Mode, number: int) -> None:
        peers = self._members.peers(mode)
        self._sending += self._history.copies.send(number, self._members.me, own, peers)

    def _meet(self) -> None:
        """Returns on every rank or on none, once all that has been sent is on its peers."""
        while self._sending:
            self._sending.pop().wait()
        own = int(self._own_requests | self._requests())
        self._own_requests &= ~Request.LONGER_TRIAL
        everyone = self._members.group.all_gather(own, math.inf, name=self._members.collective)
        self.agreed = Request(functools.reduce(operator.or_, everyone))

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        mode = self._history.mode
        if mode is Mode.UNKNOWN:
            self._stepped.add(optimizer)
        if mode not in (Mode.IN_PLACE, Mode.TRIAL):
            return
        if not self._parameters:
            self._find_parameters()
        if self._parameters.isdisjoint(map(id, _items.parameters(optimizer))):
            return
        if self._before_step is not None:
            if _nccl.is_in_use():  # Every step then waits for NCCL, which fails after a loss.
                self._own_requests |= Request.COPY_WEIGHTS
            return
        own = _copies.dumps(_items.own(self._items))
        if mode is Mode.IN_PLACE:
            _nccl.confirm()
            self._send(own, mode, self._history.number + 1)
            self._meet()
            self._history.weights = None
        self._before_step = own

    def on_collective(self, group_name: str | None = None) -> None:
        """It could have failed. `group_name` is that of one of PyTorch's."""
        if self._committing or (self._writer is not None and self._writer.uses(group_name)):
            return
        trial = self._history.mode is Mode.TRIAL
        if self._before_step is not None or (trial and self._weights_have_changed()):
            self._own_requests |= Request.COPY_WEIGHTS

    def _check_optimizers(self) -> None:
        known = {id(each) for each in _items.leaves(dict(self._items))} | self._parameters
        for name, item in self._items.items():
            if any(id(each) not in known for each in _items.parameters(item)):
                raise _process_state.misuse(
                    f"{name} has parameters that no other item of the State has: add their module"
                )
        # Only a warning, since an item may hold the optimizer and restore it.
        optimizers = [x for x in self._items.values() if isinstance(x, torch.optim.Optimizer)]
        unkept = self._parameters - {id(x) for each in optimizers for x in _items.parameters(each)}
        for each in self._stepped:
            if self._members.me.rank == 0 and not unkept.isdisjoint(map(id, each.state)):
                _native.warn(
                    f"the model's {type(each).__name__} is no item of the State: add it, or a "
                    "replacement will lack its state"
                )
        self._stepped.clear()

    def _trial_mode(self) -> Mode:
        """Compares the ranks' weights, which may be alike only for want of a step."""
        self._check_optimizers()
        digest = None
        if not self._state._contents.check_sharded():
            tensors = (x for x in _items.leaves(_items.weights(self._items)) if torch.is_tensor(x))
            samples = [_sample(each).tolist() for each in tensors]
            digest = hashlib.sha256(repr(samples).encode()).digest()
        digests = set(
            self._members.group.all_gather(digest, math.inf, name=self._members.collective)
        )
        return Mode.TRIAL if len(digests) == 1 and digest is not None else Mode.SHARDED

    def _record(self, mode: Mode, settings: Values) -> None:
        history = self._history
        pickled = _copies.dumps(settings)
        history.number += 1
        self._state.step += 1
        history.commits[history.number] = Commit(
            self._state.step, self._members.size, mode, pickled
        )
        self._state._contents.unassigned = {}

    def _commit_shards(self) -> None:
        """They travel during the next step, so the commit before this one is kept until then."""
        history = self._history
        _nccl.confirm()
        if history.mode is Mode.SHARDED:
            self._meet()
            history.keep_only(history.number)
            own = _copies.dumps(_items.everything(self._items), sharded=True)
            self._record(Mode.SHARDED, {})
            self._send(own, Mode.SHARDED, history.number)
        else:  # The commit before is of another mode, and cannot be kept beside this one.
            own = _copies.dumps(_items.everything(self._items), sharded=True)
            self._send(own, Mode.SHARDED, history.number + 1)
            self._meet()
            self._record(Mode.SHARDED, {})
            history.keep_only(history.number)
            history.weights = self._copy = self._before_step = None

    def _commit_replicas(self, mode: Mode, *, first: bool) -> None:
        history = self._history
        own, early = _copies.dumps(_items.own(self._items)), self._before_step
        has_met = mode is Mode.IN_PLACE and early is not None
        if not first and (self._weights_have_changed() if early is None else own != early):
            self._own_requests |= Request.COPY_WEIGHTS
        if early is None and any(
            isinstance(x, torch.optim.Optimizer) for x in self._items.values()
        ):
            self._own_requests |= Request.LONGER_TRIAL
        if not has_met or Request.COPY_WEIGHTS in self._own_requests:
            _nccl.confirm()
        if not has_met:
            self._send(own, mode, history.number + 1)
            self._meet()
        if Request.COPY_WEIGHTS in self.agreed:
            mode = Mode.COPIED
        elif mode is Mode.TRIAL and not first and Request.LONGER_TRIAL not in self.agreed:
            mode = Mode.IN_PLACE if _group_hooks.AVAILABLE else Mode.COPIED
        in_place = mode is Mode.IN_PLACE
        self._copy = None if in_place else _copy_weights(_items.weights(self._items), self._copy)
        history.weights = self._copy
        self._record(mode, _items.settings(self._items))
        history.keep_only(history.number)
        self._samples, self._before_step = list(map(_sample, self._sampled)), None
        if has_met and own != early:
            self._send(own, mode, history.number)

    def commit(self) -> None:
        self._committing = True
        try:
            mode = self._history.mode
            first = mode is Mode.UNKNOWN
            if not self._parameters:
                self._find_parameters()
                if self._parameters:  # Whether this step has changed them is not known.
                    self._own_requests |= Request.LONGER_TRIAL
            if mode in (Mode.UNKNOWN, Mode.TRIAL):
                mode = self._trial_mode()
            if mode is Mode.SHARDED:
                self._commit_shards()
            else:
                self._commit_replicas(mode, first=first)
            # It must come after NCCL's hook, which can fail, and which a new group may have added.
            self._hook.remove()
            self._hook = register_optimizer_step_pre_hook(self._callback)
            _workers.progress(self._state.step)
            last = Request.LAST_CHECKPOINT in self.agreed
            if self._writer is not None and (last or Request.CHECKPOINT in self.agreed):
                self._writer.write(
                    self._items, self._state.step, replicated=mode is not Mode.SHARDED, wait=last
                )
        finally:
            self._committing = False

    def end(self) -> None:
        """Has the history keep the items' weights, if they are still those of its commit."""
        history = self._history
        only_in_items = history.mode is Mode.IN_PLACE and history.weights is None
        if only_in_items and self._before_step is None and not self._weights_have_changed():
            history.weights = _items.weights(self._items)
        self._state._contents.drop_assigned()
