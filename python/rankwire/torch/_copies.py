"""Copies of each rank's own state, by the number of their commit. Its peers keep them too."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._utils import _flatten_dense_tensors

from rankwire import _calls, _cuda, _pickling
from rankwire._future import Future
from rankwire._groups import Group
from rankwire._lending import lend
from rankwire._shards import is_distributed
from rankwire.torch import _items
from rankwire.torch._items import Values

# One call carries this many bytes of a copy.
_PART = 16 << 20
# In elements.
_SMALL_TENSOR = 16384

Pickled = list[bytes | memoryview]


class Owner(NamedTuple):
    rank: int
    name: str


def _from_local(local: Any, placements: Any, shape: Any, stride: Any, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor

    local = local.to(mesh.device_type)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _without_mesh(leaf: Any, _: str) -> Any:
    if not is_distributed(leaf):
        return leaf
    layout = leaf.placements, leaf.shape, leaf.stride()
    rebuild = functools.partial(_from_local, leaf.detach().to_local(), *layout)
    return _items.Shard(_items.describe_mesh(leaf.device_mesh), rebuild)


def _pack(entries: Values) -> tuple[Values, list[Any]]:
    """Joins a module's small tensors, since each costs a pickle and on a GPU a wait."""
    rest: Values = {}
    groups: dict[object, Values] = {}
    for key, each in entries.items():
        dense = (
            type(each) is torch.Tensor and each.layout is torch.strided and not each.is_quantized
        )
        if dense and each.numel() <= _SMALL_TENSOR:
            groups.setdefault((each.dtype, each.device), {})[key] = each
        else:
            rest[key] = each
    with torch._C._DisableAutocast():  # It refuses to join any 16-bit type but its own.
        return rest, [
            (
                {key: tuple(x.shape) for key, x in each.items()},
                _flatten_dense_tensors(list(each.values())),
            )
            for each in groups.values()
        ]


def _unpack(rest: Values, groups: list[Any]) -> Values:
    for shapes, flat in groups:
        parts = flat.split([math.prod(each) for each in shapes.values()])
        rest.update({key: x.view(shapes[key]) for key, x in zip(shapes, parts, strict=True)})
    return rest


def dumps(values: Values, *, sharded: bool = False) -> Pickled:
    """What a module or an optimizer does not copy to its device is apart, to be loaded there."""
    plain = {name: each for name, each in values.items() if _items.is_plain(each)}
    objects = {name: each for name, each in values.items() if name not in plain}
    objects = _items.map_leaves(objects, _without_mesh) if sharded else objects
    opaque = {name: objects.pop(name) for name in list(objects) if _items.is_opaque(objects[name])}
    inner = bytes(_pickling.dumps({**plain, **opaque}, "a value of the State", 1)[0])
    packed = {name: _pack(each) for name, each in objects.items()}
    whole = memoryview(bytes(_pickling.dumps((inner, packed), "an item of the State", 1)[0]))
    return [whole[at : at + _PART] for at in range(0, len(whole), _PART)]


def loads_on_host(segments: Sequence[Any]) -> Any:
    with _cuda.keeping_on_host():
        return _pickling.loads(segments, "the State")


def loads(parts: Pickled) -> Values:
    inner, packed = loads_on_host([b"".join(parts)])
    objects = {name: _unpack(*each) for name, each in packed.items()}
    return {**_pickling.loads([inner], "the State"), **objects}


def choose_peers(hosts: Sequence[str], rank: int, count: int) -> list[int]:
    """Returns the ranks that keep this one's copies: on other hosts, and evenly spread."""
    start = rank + hosts.count(hosts[rank])
    others = (each for each in range(len(hosts)) if each != rank)
    return sorted(others, key=lambda x: (hosts[x] == hosts[rank], (x - start) % len(hosts)))[:count]


class Copies:
    """Handlers use the one that was made last."""

    def __init__(self, group: Group) -> None:
        global _latest  # noqa: PLW0603
        self._group = group
        self._whole: dict[tuple[int, Owner], Pickled] = {}
        self._arriving: dict[tuple[int, Owner], dict[int, bytes]] = {}
        _latest = self

    def sizes(self) -> dict[tuple[int, Owner], int]:
        """Returns how many parts each whole copy has."""
        return {key: len(parts) for key, parts in self._whole.copy().items()}

    def keep_only(self, first: int, last: float = math.inf) -> None:
        for kept in (self._whole, self._arriving):
            for key in list(kept):
                if not first <= key[0] <= last:
                    kept.pop(key, None)

    def send(
        self, number: int, owner: Owner, parts: Pickled, peers: Sequence[str]
    ) -> list[Future[None]]:
        self._whole[number, owner] = parts
        about = self._group.generation(), number, tuple(owner), len(parts)
        return [
            _calls.rpc_async(
                peer, _keep, (*about, index, lend(pickle.PickleBuffer(part))), timeout=math.inf
            )
            for peer in peers
            for index, part in enumerate(parts)
        ]

    def get(self, number: int, owner: Owner, holder: str, count: int) -> Pickled:
        if (number, owner) in self._whole:
            return self._whole[number, owner]
        futures = [
            _calls.rpc_async(holder, _give, (number, owner, index), timeout=math.inf)
            for index in range(count)
        ]
        return [bytes(each.wait()) for each in futures]


_latest: Copies


def _keep(
    generation: int, number: int, owner: tuple[int, str], count: int, index: int, part: Any
) -> None:
    key, part = (number, Owner(*owner)), bytes(part)
    # After a regroup, that number may stand for another commit.
    if generation == _latest._group.generation():
        parts = _latest._arriving.setdefault(key, {})
        parts[index] = part
        if len(parts) == count:
            _latest._whole[key] = [parts[each] for each in range(count)]
            _latest._arriving.pop(key, None)


def _give(number: int, owner: Owner, index: int) -> Any:
    return lend(pickle.PickleBuffer(_latest._whole[number, owner][index]))
