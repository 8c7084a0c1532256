"""The hooks that process groups run as each collective is issued."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwire.torch import _patching

AVAILABLE = hasattr(dist.ProcessGroup, "register_post_hook")

_FIRST_ID = 0x7257

_Ending = Callable[[dist.ProcessGroup], None]

# One for each hook. A hook that is still registered when Python has ended crashes the process.
_endings: dict[dist.ProcessGroup, list[_Ending | None]] = {}


def add(
    group: dist.ProcessGroup,
    hook: Callable[[Any], None],
    ending: _Ending | None = None,
    before: Callable[[Any], None] | None = None,
) -> None:
    """`ending` runs when the group is destroyed, or Python exits; `before`, before each issue."""
    if AVAILABLE:
        _install()
        endings = _endings.setdefault(group, [])
        _patching.exempt_from_compile(hook)
        group.register_post_hook(_FIRST_ID + len(endings), hook)
        if before is not None:
            _patching.exempt_from_compile(before)
            group.register_pre_hook(_FIRST_ID + len(endings), before)
        endings.append(ending)


def on_new_group(cover: Callable[[dist.ProcessGroup], None]) -> None:
    """Has `cover` called with each group that is made from now on."""

    def register(
        original: Callable[..., None], group: dist.ProcessGroup, *args: Any, **keywords: Any
    ) -> None:
        original(group, *args, **keywords)
        cover(group)

    _patching.wrap(c10d, "_register_pg_in_world", register)


def _remove(groups: set[dist.ProcessGroup]) -> None:
    for group in groups:
        for index, ending in enumerate(_endings.pop(group, ())):
            group.unregister_pre_hook(_FIRST_ID + index)
            group.unregister_post_hook(_FIRST_ID + index)
            if ending is not None:
                ending(group)


def _unregister(unregister: Callable[..., None], *args: Any) -> None:
    unregister(*args)
    _remove(_endings.keys() - c10d._world.pg_map.keys())


@functools.cache
def _install() -> None:
    _patching.wrap(c10d, "_unregister_process_group", _unregister)
    _patching.wrap(c10d, "_unregister_all_process_groups", _unregister)
    atexit.register(lambda: _remove(set(_endings)))
