"""The members' parts of a version that a group publishes, and the value that they make together."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from rankwire._errors import SerializationError


@dataclass
class Pieces:
    """Parts of one PyTorch tensor of this shape, each by the offsets of its first element."""

    shape: tuple[int, ...]
    parts: dict[tuple[int, ...], Any]

    def places(self) -> Iterator[tuple[tuple[slice, ...], Any]]:
        for offsets, part in self.parts.items():
            ends = zip(offsets, part.shape, strict=True)
            yield tuple(slice(start, start + size) for start, size in ends), part


def is_distributed(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _any_leaf(value: Any, test: Callable[[object], bool]) -> bool:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_any_leaf(each, test) for each in items)
    return test(value)


def has_pieces(value: object) -> bool:
    return _any_leaf(value, lambda leaf: isinstance(leaf, Pieces))


def _with_items(like: Any, items: Any) -> Any:
    """Returns a container of the same kind. A ``state_dict`` keeps its ``_metadata``."""
    if isinstance(like, dict):
        made = copy.copy(like)
        made.clear()
        made.update(items)
        return made
    if isinstance(like, Mapping):
        return dict(items)
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _map_leaves(value: Any, test: Callable[[object], bool], change: Callable[[Any], Any]) -> Any:
    if test(value):
        return change(value)
    if not _any_leaf(value, test):
        return value
    if isinstance(value, Mapping):
        return _with_items(value, {k: _map_leaves(v, test, change) for k, v in value.items()})
    return _with_items(value, [_map_leaves(each, test, change) for each in value])


def _own_piece(tensor: Any) -> Pieces:
    if any(each.is_partial() for each in tensor.placements):
        raise SerializationError(
            f"a DTensor with the placements {tensor.placements} has yet to be reduced: "
            "redistribute() it first"
        )
    local = tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local
    coordinate = tensor.device_mesh.get_coordinate()
    # Of those that have the same piece, the first gives it.
    places = () if coordinate is None else zip(coordinate, tensor.placements, strict=True)
    if coordinate is None or any(at > 0 and each.is_replicate() for at, each in places):
        return Pieces(tuple(tensor.shape), {})
    chunks = tensor.__create_chunk_list__()
    if len(chunks) != 1 or tuple(chunks[0].sizes) != tuple(local.shape):
        raise SerializationError(
            f"the shard of a DTensor with the placements {tensor.placements} is not one block of "
            "it: redistribute() it first"
        )
    return Pieces(tuple(tensor.shape), {tuple(chunks[0].offsets): local})


def plain_paths(value: object, path: str = "") -> Iterator[str]:
    """Names the items, within mappings, that hold no DTensor."""
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if isinstance(item, Mapping):
            yield from plain_paths(item, f"{path}[{key!r}]")
        elif not _any_leaf(item, is_distributed):
            yield f"{path}[{key!r}]"


def _without(value: Any, paths: Container[str], path: str = "") -> Any:
    if not isinstance(value, Mapping):
        return value
    items = ((key, item, f"{path}[{key!r}]") for key, item in value.items())
    kept = {
        key: _without(item, paths, at)
        for key, item, at in items
        if at not in paths or _any_leaf(item, is_distributed)
    }
    unchanged = all(key in kept and kept[key] is item for key, item in value.items())
    return value if unchanged else _with_items(value, kept)


def shard(value: object, given_elsewhere: Container[str]) -> object:
    """Returns what this member publishes. `given_elsewhere` has `plain_paths` of another's."""
    return _map_leaves(_without(value, given_elsewhere), is_distributed, _own_piece)


def _join_pieces(shards: list[Any], path: str) -> Pieces:
    shape = shards[0].shape
    if any(not isinstance(each, Pieces) or each.shape != shape for each in shards):
        raise SerializationError(f"the members disagree on the shape or the type of {path}")
    parts = [part for each in reversed(shards) for part in each.parts.items()]
    if len({part.dtype for _, part in parts}) > 1:
        raise SerializationError(f"the members disagree on the dtype of {path}")
    # Of those with the same offsets the last is kept: the lowest rank's that is not empty.
    whole = Pieces(shape, dict(sorted(parts, key=lambda part: part[1].numel())))
    if not parts or sum(part.numel() for part in whole.parts.values()) != math.prod(shape):
        raise SerializationError(
            f"the shards of {path} do not make a whole tensor: publish it with the group of all "
            "the workers in its device mesh"
        )
    return whole


def _join(shards: list[Any], path: str) -> Any:
    first = shards[0]
    if isinstance(first, Pieces):
        return _join_pieces(shards, path)
    if all(isinstance(each, Mapping) for each in shards):
        keys = dict.fromkeys(key for each in shards for key in each)
        having = ((key, [each[key] for each in shards if key in each]) for key in keys)
        return _with_items(first, {key: _join(items, f"{path}[{key!r}]") for key, items in having})
    if not any(map(has_pieces, shards)):
        return first
    if any(not isinstance(each, list | tuple) or len(each) != len(first) for each in shards):
        raise SerializationError(f"the members disagree on the length or the type of {path}")
    columns = enumerate(zip(*shards, strict=True))
    return _with_items(first, [_join(list(items), f"{path}[{at}]") for at, items in columns])


def join(shards: list[Any]) -> Any:
    """Returns one value, in which a sharded tensor is still `Pieces`."""
    together = all(isinstance(each, Mapping) for each in shards) or has_pieces(shards)
    return _join(shards, "value") if together else shards


def assemble(value: object) -> Any:
    """Replaces each `Pieces` with a tensor. Those that were tied give the same one."""
    made: MutableMapping[object, Any] = {}

    def tensor_of(pieces: Pieces) -> Any:
        parts = pieces.parts.items()
        layout = ((at, x.data_ptr(), x.shape, x.stride(), x.dtype) for at, x in parts if x.numel())
        key = pieces.shape, *layout
        if key not in made or len(key) == 1:
            with sys.modules["torch"].inference_mode(False):
                made[key] = next(iter(pieces.parts.values())).new_empty(pieces.shape)
                for place, part in pieces.places():
                    made[key][place] = part
        return made[key]

    return _map_leaves(value, lambda leaf: isinstance(leaf, Pieces), tensor_of)
