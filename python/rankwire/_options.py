"""Checks the arguments of `init`, which become the C library's options."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, SupportsFloat, SupportsIndex, TypedDict, get_args, get_type_hints

from rankwire._errors import config_error
from rankwire._workers import WorkerInfo

Row = str | tuple[str, int | str, str, int | str] | WorkerInfo


class Settings(TypedDict, total=False):
    """The further keywords of `init`. They are the C library's options; see docs/settings.md."""

    local_rank: int | None
    job: str | None
    group: str | None
    listen: str | None
    ifname: str | None
    advertise: str | None
    bulk_port: int | None
    transport: str | None
    secret: str | None
    certs: str | os.PathLike[str] | None
    insecure: bool
    trust_domains: str | None
    threads: int | None
    connections: int | None
    connect_retries: int | None
    connect_timeout: float | None
    call_timeout: float | None
    close_wait: float | None
    heartbeat_timeout: float | None
    max_payload: int | None
    max_client_payload: int | None
    queue_bytes: int | None
    max_value: int | None
    stall_timeout: float | None
    evict_stalled: bool
    progress_name: str | None
    join_running: bool
    metrics: str | None
    audit_log: str | os.PathLike[str] | None


_HINTS: dict[str, Any] = {
    **get_type_hints(Settings),
    **dict.fromkeys(["name", "master", "coordinator"], str),
    **dict.fromkeys(["rank", "world_size"], int),
}
_CREDENTIALS = ("secret", "certs")
_OTHERS = ("timeout", "workers", "cuda_device", "allow_pickle")
# For each declared type, what is accepted and its name in errors. As a bool, "0" would be true.
_KINDS: dict[type, tuple[type, str]] = {
    str: (str, "a str"),
    int: (SupportsIndex, "an int"),
    float: (SupportsFloat, "a number of seconds"),
    bool: (SupportsIndex, "True or False"),
}


def checked(given: Mapping[str, object]) -> dict[str, Any]:
    """Checks the names and the types of `init`'s keywords, and leaves out those that are None."""
    options: dict[str, Any] = {}
    for key, value in given.items():
        if key not in _HINTS:
            near = difflib.get_close_matches(key.removeprefix("join_"), [*_HINTS, *_OTHERS], 1)
            remedy = f"did you mean {near[0]!r}?" if near else "see help(rankwire.init)"
            raise TypeError(f"init has no argument {key!r}: {remedy}")
        if value is not None:
            options[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
            accepted, noun = _KINDS[(*get_args(_HINTS[key]), _HINTS[key])[0]]
            if not isinstance(options[key], accepted):
                # Only the type, since the value may be a secret.
                raise TypeError(f"init's {key} must be {noun}, not {type(value).__name__}")
    _keep_tls(options)
    return options


def _keep_tls(options: Mapping[str, Any]) -> None:
    """The C library takes insecure=False as unset, so RANKWIRE_INSECURE would override it."""
    if options.get("insecure", True) or any(_tidy(options.get(key, "")) for key in _CREDENTIALS):
        return
    if _tidy(os.environ.get("RANKWIRE_INSECURE", "")) not in ("", "0"):
        raise config_error(
            "init's insecure=False asks for TLS, and RANKWIRE_INSECURE is set: "
            "unset it, or give secret or certs"
        )


def _tidy(field: object) -> str:
    """A table is often a file's lines, the first of which may have a byte-order mark."""
    return str(field).removeprefix("\ufeff").strip()


def _row(position: int, entry: Row) -> tuple[str, int, str]:
    if isinstance(entry, str):
        return f"worker{position}", position, _tidy(entry)
    try:
        if not (isinstance(entry[0], str) and isinstance(entry[2], str)):
            raise TypeError
        name, rank, ip, port = map(_tidy, entry[:4])
        return name, int(rank), f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
    except (TypeError, ValueError, LookupError):
        raise config_error(
            f'workers[{position}] is {entry!r}: give "host:port", or (name, rank, ip, port)'
        ) from None


def table(workers: Iterable[Row]) -> list[tuple[str, int, str]]:
    """Returns each worker's name, rank and address. Blank lines do not count."""
    if isinstance(workers, str | bytes | Mapping | Set) or not isinstance(workers, Iterable):
        raise config_error(
            f'workers is {workers!r}: give a list of "host:port", or of (name, rank, ip, port)'
        )
    entries = [each for each in workers if not isinstance(each, str) or _tidy(each)]
    return [_row(*each) for each in enumerate(entries)]
