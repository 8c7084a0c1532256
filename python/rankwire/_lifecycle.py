"""Joining a job, and leaving it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, Unpack

from rankwire import _native, _serving, _session
from rankwire._errors import ConfigError, Error, from_status
from rankwire._workers import WorkerInfo

# The codes with which a job refuses a worker for its settings.
_DISAGREEMENTS = {"INVALID_ARGUMENT", "ALREADY_EXISTS", "NOT_FOUND"}


class Settings(TypedDict, total=False):
    """The further keywords of `init`. They are the C library's options; see docs/settings.md."""

    local_rank: int | None
    job: str | None
    listen: str | None
    ifname: str | None
    advertise: str | None
    transport: str | None
    secret: str | None
    certs: str | os.PathLike[str] | None
    insecure: bool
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
    progress_name: str | None
    join_running: bool
    metrics: str | None
    audit_log: str | os.PathLike[str] | None


def _table_row(position: int, entry: str | WorkerInfo) -> tuple[str, int, str]:
    if isinstance(entry, str):
        return f"worker{position}", position, entry
    try:
        name, rank, ip, port = entry[:4]
    except (TypeError, ValueError):
        message = f'workers[{position}] is {entry!r}: give "host:port", or (name, rank, ip, port)'
        raise from_status("INVALID_ARGUMENT", message, kind=ConfigError) from None
    return name, rank, f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def init(
    name: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    *,
    timeout: float | None = None,
    master: str | None = None,
    coordinator: str | None = None,
    workers: Iterable[str | WorkerInfo] | None = None,
    allow_pickle: bool = True,
    cuda_device: int | None = None,
    **settings: Unpack[Settings],
) -> None:
    """Joins a job, and returns when every worker has.

    Under ``rankwire run``, torchrun, Paddle's launcher or ``srun``, and alone, it needs no
    arguments. An argument wins over a ``RANKWIRE_`` variable, which wins over a launcher's.

    Args:
        name: This worker's; by default ``worker<rank>``.
        rank: This worker's, from 0.
        world_size: How many workers the job has.
        timeout: The seconds to wait for them, and the default of the collectives; 900.
        master: The ``host:port`` at which rank 0 hosts the coordinator.
        coordinator: The address of a coordinator that already runs.
        workers: Every worker, for a job with no coordinator: ``"host:port"`` in rank order, or
            ``(name, rank, ip, port)``. This call then waits for nobody.
        allow_pickle: If False, this worker unpickles nothing. Calls and collectives carry JSON.
        cuda_device: The ordinal on which CUDA tensors arrive, and the default of communicators; by
            default, the local rank modulo the number of visible devices.
        settings: Such as ``threads``, ``certs`` and ``stall_timeout``.

    Raises:
        ConfigError: The settings are wrong, or disagree with the job's.
        Timeout: Its ``ranks`` have not joined.
    """
    if cuda_device is not None and not (isinstance(cuda_device, int) and cuda_device >= 0):
        message = f"cuda_device is {cuda_device!r}: give a CUDA ordinal, such as 0"
        raise from_status("INVALID_ARGUMENT", message, kind=ConfigError)
    options: dict[str, Any] = {
        **settings,
        "name": name,
        "rank": rank,
        "world_size": world_size,
        "join_timeout": _session.seconds(timeout),
        "master": master,
        "coordinator": coordinator,
        "workers": None if workers is None else [_table_row(*each) for each in enumerate(workers)],
    }
    options = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in options.items()
        if value is not None
    }
    session = _session.begin(
        lambda: _session.Session(_create_agent(options), allow_pickle, cuda_device)
    )
    try:
        _serving.serve(session)
        session.agent.start()
    except BaseException as error:
        _end(session, "rankwire.init() has failed: call it again")
        if isinstance(error, Error) and error.code in _DISAGREEMENTS:
            raise _as_config_error(error) from None
        raise


def _as_config_error(error: Error) -> Error:
    return from_status(error.code, str(error), error.ranks, ConfigError)


def _create_agent(options: dict[str, Any]) -> _native.Agent:
    try:
        return _native.Agent(**options)
    except Error as error:
        raise _as_config_error(error) from None


def _end(session: _session.Session, absence: str) -> None:
    _session.end(session, absence)
    _serving.coroutines.stop()


def _stop(how: Callable[[_native.Agent], None]) -> None:
    session = _session.current()
    if _serving.current_call() is not None:
        raise _session.misuse("a handler cannot stop its worker: have the main thread do it")
    stopped = True
    try:
        how(session.agent)
        _native.read_replies()  # A CUDA tensor among them needs the agent.
    except Error as error:
        # From a handler, or beside another thread's shutdown, nothing has happened.
        stopped = error.code != "FAILED_PRECONDITION"
        raise
    finally:
        if stopped:
            _end(session, "Rankwire has shut down: call rankwire.init() to start again")


def shutdown(timeout: float | None = None) -> None:
    """Serves until every worker has called this and no call is in flight anywhere, then stops.

    It stops even if it raises, and `init` may then be called again. To the others, a worker that
    exits without this or `leave` is lost.

    Raises:
        WorkerLost: A worker died first.
        Timeout: `timeout` seconds passed; by default it waits for ever.
    """
    span = _session.seconds(timeout)
    _stop(lambda agent: agent.shutdown(float(span)))


def leave() -> None:
    """Leaves a running job in good order, without waiting for the others, who then `regroup`."""
    _stop(_native.Agent.leave)
