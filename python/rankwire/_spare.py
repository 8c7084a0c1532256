"""A spare of ``rankwire run --spares`` waits here to learn which worker it replaces.

common/config/spare.h describes the handoff. Python takes it itself, since `os.environ` does not see
what C sets, and so that signal handlers run during the wait.
"""

from __future__ import annotations

import errno
import fcntl
import os

from rankwire._errors import config_error

_VARIABLE = b"RANKWIRE_SPARE"
_UNASSIGNED = "unassigned-spare"


def await_assignment() -> None:
    """Returns once the environment is a worker's, which outside a spare is at once."""
    path = os.environb.get(_VARIABLE, b"").strip()
    if not path:
        return
    try:
        with open(path, "rb") as assignment:
            fcntl.flock(assignment, fcntl.LOCK_SH)
            entries = assignment.read().split(b"\0")[:-1]
        if not entries:
            raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
    except OSError as error:
        raise config_error(
            f"this spare cannot get a rank from its launcher ({os.fsdecode(path)}: "
            f"{error.strerror}): it must run as the launcher's user, and see its /proc"
        ) from None
    for name, _, value in (entry.partition(b"=") for entry in entries):
        if os.environb.get(name) == _UNASSIGNED.encode():
            os.environb[name] = value
    os.environb.pop(_VARIABLE, None)


class _WaitingEnviron(os._Environ):  # type: ignore[type-arg]
    """`os.environ` in a spare: reading a value that depends on the rank waits for the rank."""

    def __getitem__(self, name: str) -> object:
        if super().__getitem__(name) == _UNASSIGNED:
            await_assignment()
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        return name in list(self)


if _VARIABLE in os.environb:
    # The object stays the same, for modules that have done `from os import environ`.
    os.environ.__class__ = _WaitingEnviron
