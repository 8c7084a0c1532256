"""."""

from rankwire import _process_state


def install(session: _process_state.Session) -> None:
    pass
