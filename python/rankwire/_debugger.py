"""Takes `breakpoint()` over for the life of a session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rankwire import _process_state
from rankwire._debug_console import Console


def _debugger_on(console: Console) -> Callable[..., Any]:
    from rankwire import _pdb  # pdb takes long to import.

    return _pdb.Debugger(console).break_in


def install(session: _process_state.Session) -> None:
    session.part(lambda _: Console(session, _debugger_on))
