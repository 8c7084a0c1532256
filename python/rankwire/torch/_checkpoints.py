"""Checkpoints of a `State`, in the format of ``torch.distributed.checkpoint``.

Each is a folder "SEQUENCE-step-STEP", and is whole once it has its ".metadata", which is written
last. It has each replicated or sharded tensor under its dotted path, such as "model.bias". All the
rest of a rank's state is in "rankwire.RANK": the bytes of ``torch.save``, with a `_TENSOR` in the
place of each of those tensors.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import io
import math
import os
import re
import shutil
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankwire import _native
from rankwire._errors import from_status
from rankwire._groups import Group
from rankwire._shards import is_distributed
from rankwire.torch import _items
from rankwire.torch._items import Values

_FORMAT = 1
_KEPT = 2
_NAME = re.compile(r"(\d+)-step-(\d+)")
# Begins a tuple of the path, the shape, the dtype, and the mesh and placements if any.
_TENSOR = "rankwire.tensor"


def _listed(folder: Path) -> list[Path]:
    """The oldest first, whole or not."""
    found = [each for each in folder.iterdir() if _NAME.fullmatch(each.name)]
    return sorted(found, key=lambda each: int(each.name.partition("-")[0]))


def _is_whole(checkpoint: Path) -> bool:
    return os.path.exists(checkpoint / ".metadata")


def newest(folder: Path) -> Path | None:
    folder.mkdir(parents=True, exist_ok=True)
    return next(filter(_is_whole, reversed(_listed(folder))), None)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _flatten(items: Mapping[str, Any], rank: int, size: int, *, replicated: bool) -> Values:
    flat: Values = {}

    def set_aside(leaf: Any, path: str, plain_too: bool = False) -> Any:
        if is_distributed(leaf):
            layout = _items.describe_mesh(leaf.device_mesh), leaf.placements
        elif plain_too and type(leaf) is torch.Tensor:
            layout = None
        else:
            return leaf
        flat[path] = leaf
        return _TENSOR, path, leaf.shape, leaf.dtype, layout

    weights = _items.map_leaves(
        _items.weights(items), functools.partial(set_aside, plain_too=replicated)
    )
    own = _items.own(items)
    values = _items.merge(weights, _items.settings(items), _items.map_leaves(own, set_aside))
    if rank == 0:  # So that other programs find a whole model.
        modules = {name: own[name] for name in items if isinstance(items[name], torch.nn.Module)}
        _items.map_leaves(modules, functools.partial(set_aside, plain_too=True))
    saved = io.BytesIO()
    divisible = replicated or any(map(is_distributed, flat.values()))
    torch.save({"format": _FORMAT, "size": None if divisible else size, "values": values}, saved)
    return {**flat, f"rankwire.{rank}": torch.frombuffer(saved.getbuffer(), dtype=torch.uint8)}


class Writer:
    """Writes for one generation. Every rank makes the same calls."""

    def __init__(self, folder: Path, group: Group, collective: str, last_at: float) -> None:
        self._folder = folder
        self._group = group
        self._collective = collective
        self._process_group: Any = None
        self._writing: concurrent.futures.Future[Any] | None = None
        self.last_at = last_at

    def uses(self, group_name: str | None) -> bool:
        return self._process_group is not None and self._process_group.group_name == group_name

    def is_due(self, interval: float) -> bool:
        idle = self._writing is None or self._writing.done()
        return idle and time.monotonic() >= self.last_at + interval

    def write(self, items: Mapping[str, Any], step: int, *, replicated: bool, wait: bool) -> None:
        """It returns once the state has been copied, unless it is to `wait`."""
        from torch.distributed.checkpoint.state_dict_saver import async_save

        self.wait()
        rank, size = dist.get_rank(), dist.get_world_size()
        if self._process_group is None:
            self._process_group = dist.new_group(backend="gloo")
        earlier: list[Path] = []
        with contextlib.suppress(OSError):  # The write then makes the folder anew, or reports it.
            earlier = _listed(self._folder) if rank == 0 else []
        number = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 1
        number = self._group.broadcast(number, 0, math.inf, name=self._collective)
        target = self._folder / f"{number:06}-step-{step}"
        flat = _flatten(items, rank, size, replicated=replicated)
        writing: Any = async_save(flat, checkpoint_id=target, process_group=self._process_group)
        self.last_at, self._writing = time.monotonic(), concurrent.futures.Future()
        writing.add_done_callback(functools.partial(_finish, self._writing, target, rank, size))
        if wait:
            self.wait()
            # A worker that exits sooner would fail the others' last collective of the write.
            self._group.barrier(math.inf, name=self._collective)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()


def _finish(
    done: concurrent.futures.Future[None], target: Path, rank: int, size: int, writing: Any
) -> None:
    """Training is worth more than a checkpoint, so a failure is only reported."""
    try:
        if rank == 0:
            _keep_if_whole(target, size, writing.exception())
    finally:
        done.set_result(None)


def _last_line(error: BaseException) -> str:
    """PyTorch's errors have each rank's traceback."""
    return (str(error).strip() or repr(error)).splitlines()[-1]


def _remove(checkpoint: Path) -> None:
    with contextlib.suppress(OSError):
        (checkpoint / ".metadata").unlink(missing_ok=True)
        shutil.rmtree(checkpoint)


def _keep_if_whole(target: Path, size: int, error: BaseException | None) -> None:
    if _is_whole(target):  # A loss may have failed only the report of that.
        error = None
    if error is None and not all(any(target.glob(f"__{rank}_*")) for rank in range(size)):
        error = OSError("some workers' files are not there: give a folder that all of them share")
    if error is not None:
        _native.warn(f"cannot write the checkpoint {target}: {_last_line(error)}")
        _remove(target)
        return
    listed = _listed(target.parent)
    kept = list(filter(_is_whole, listed))[-_KEPT:]
    for each in listed[: listed.index(target)]:
        if each not in kept:
            _remove(each)


@functools.lru_cache(maxsize=1)
def _metadata(checkpoint: Path) -> Any:
    """It lists every shard, so it is not to be read again for each."""
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(checkpoint).read_metadata()


def _read(checkpoint: Path, tensors: Values) -> None:
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_loader import load as load_tensors

    reader: Any = FileSystemReader(checkpoint)
    reader.read_metadata = lambda *_, **__: _metadata(checkpoint)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load_tensors(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise _unreadable(checkpoint, _last_line(error)) from error


def _unreadable(checkpoint: Path, cause: str) -> Exception:
    remedy = "remove it, to start from the one before"
    return from_status("DATA_LOSS", f"cannot read the checkpoint {checkpoint} ({cause}): {remedy}")


def _read_shard(checkpoint: Path, place: tuple[Any, ...], mesh: Any) -> Any:
    from torch.distributed.tensor import empty

    _, path, shape, dtype, (_, placements) = place
    tensor = empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    _read(checkpoint, {path: tensor})
    return tensor


def _with_tensors(value: Any, checkpoint: Path, wanted: Values) -> Any:
    """Puts a tensor in the place of each `_TENSOR`, and in `wanted` too, to be read."""
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == _TENSOR:
        _, path, shape, dtype, layout = value
        if layout is not None:
            return _items.Shard(layout[0], functools.partial(_read_shard, checkpoint, value))
        return wanted.setdefault(path, torch.empty(shape, dtype=dtype, device="cpu"))
    if isinstance(value, dict):
        value.update({key: _with_tensors(each, checkpoint, wanted) for key, each in value.items()})
    elif type(value) in (list, tuple):
        return type(value)(_with_tensors(each, checkpoint, wanted) for each in value)
    return value


def load(checkpoint: Path, rank: int, size: int) -> Values:
    """A rank that the checkpoint lacks gets the state of rank 0, without its random generators."""
    _metadata.cache_clear()
    try:
        entries = _metadata(checkpoint).state_dict_metadata
        key = f"rankwire.{rank if f'rankwire.{rank}' in entries else 0}"
        data = bytearray(entries[key].size[0])
    except Exception as error:
        raise _unreadable(checkpoint, repr(error)) from error
    _read(checkpoint, {key: torch.frombuffer(data, dtype=torch.uint8)})
    place = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"
    saved = torch.load(
        io.BytesIO(data),
        map_location=lambda storage, at: (
            storage if at == "cpu" else storage.to(device=torch.device(place))
        ),
        weights_only=False,
    )
    if saved["format"] != _FORMAT:
        raise _unreadable(checkpoint, "a later release of Rankwire wrote it")
    if saved["size"] not in (None, size):
        raise _unreadable(
            checkpoint, f"it has a part of the model for each of {saved['size']} ranks"
        )
    wanted: Values = {}
    values: Values = _with_tensors(saved["values"], checkpoint, wanted)
    _read(checkpoint, wanted)
    if key != f"rankwire.{rank}":
        del values[_items.RANDOM]
    return values
