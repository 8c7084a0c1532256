"""Rankwire's exceptions, and which one each status of the C library raises."""

# ruff: noqa: N818

from __future__ import annotations

import pickle
import re


class Error(RuntimeError):
    """Any failure of Rankwire's own.

    Attributes:
        code: The name of its gRPC status, such as ``"NOT_FOUND"``, or ``"WORKER_LOST"``.
        ranks: The ranks that were lost, or that a timeout waited for: the first 32.
    """

    code: str = "UNKNOWN"
    ranks: tuple[int, ...] = ()


class WorkerLost(Error):
    """A worker that the operation needs is gone. ``ranks`` names it."""


class Timeout(Error, TimeoutError):
    """The time ran out. ``ranks`` were being waited for."""


class PermissionDenied(Error):
    """One end does not trust the other, or refuses pickles."""


class ConfigError(Error):
    """The settings are wrong, or disagree with the job's; or NCCL, CUDA or a GPU is missing."""


class SerializationError(Error, pickle.PickleError):
    """An argument, a result or a function could not be pickled, or unpickled at the other end."""


class RemoteError(Error):
    """Stands in for a remote exception that could not be raised here as itself."""


_CLASSES: dict[str, type[Error]] = {
    "WORKER_LOST": WorkerLost,
    "DEADLINE_EXCEEDED": Timeout,
    "PERMISSION_DENIED": PermissionDenied,
    "UNAUTHENTICATED": PermissionDenied,
}
# The messages for a missing NCCL, driver or device, which have no status code of their own.
_MISSING = re.compile(r"there is no (NCCL|CUDA) | has no (nccl|cu)\w+: |starting the driver")


def from_status(
    code: str, message: str, ranks: tuple[int, ...] = (), kind: type[Error] | None = None
) -> Error:
    """Returns the exception for one of the C library's errors."""
    if code in {"FAILED_PRECONDITION", "INVALID_ARGUMENT"} and _MISSING.search(message):
        kind = ConfigError
    error = (kind or _CLASSES.get(code, Error))(message)
    error.code = code
    error.ranks = ranks
    return error


def config_error(message: str) -> Error:
    return from_status("INVALID_ARGUMENT", message, kind=ConfigError)


for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "rankwire"
