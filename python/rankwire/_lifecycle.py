"""Joining a job, and leaving it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from rankwire import _debugger, _native, _options, _process_state, _serving, _spare, _stacks
from rankwire._errors import ConfigError, Error, config_error, from_status

# The codes with which a job refuses a worker for its settings.
_CONFIG_CODES = {"INVALID_ARGUMENT", "ALREADY_EXISTS", "NOT_FOUND"}


def init(
    name: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    *,
    timeout: float | None = None,
    master: str | None = None,
    coordinator: str | None = None,
    workers: Iterable[_options.Row] | None = None,
    allow_pickle: bool = True,
    cuda_device: int | None = None,
    **settings: Unpack[_options.Settings],
) -> None:
    """Joins a job, and returns when every worker has.

    Under ``rankwire run``, torchrun, Paddle's launcher or ``srun``, and alone, it needs no
    arguments. An argument wins over a ``RANKWIRE_`` variable, which wins over a launcher's.
    A spare of ``rankwire run --spares`` waits here, with no timeout, until it replaces a worker.

    Args:
        name: This worker's; by default ``worker<rank>``, or ``<group><number>``.
        rank: This worker's, from 0.
        world_size: How many workers the job has.
        timeout: The seconds to wait for them, and the default of the collectives; 900.
        master: The ``host:port`` at which rank 0 hosts the coordinator.
        coordinator: The address of one that already runs; for standbys, several with commas.
        workers: Every worker, for a job with no coordinator: ``"host:port"`` in rank order, or
            ``(name, rank, ip, port)``. Stray spaces and blank lines do not count, so a file's lines
            will do. This call then waits for nobody.
        allow_pickle: If False, this worker unpickles nothing. Calls and collectives carry JSON.
        cuda_device: The ordinal on which CUDA tensors arrive, and the default of communicators; by
            default, the local rank modulo the number of visible devices.
        settings: The other options of docs/settings.md, such as ``group``, ``threads``,
            ``certs``, ``call_timeout``, ``heartbeat_timeout`` and ``stall_timeout``.

    Raises:
        ConfigError: The settings are wrong, or disagree with the job's.
        Timeout: Its ``ranks`` have not joined.
    """
    if cuda_device is not None and not (isinstance(cuda_device, int) and cuda_device >= 0):
        raise config_error(f"cuda_device is {cuda_device!r}: give a CUDA ordinal, such as 0")
    if not isinstance(allow_pickle, int):
        raise TypeError(f"init's allow_pickle must be True or False, not {allow_pickle!r}")
    place = {"name": name, "rank": rank, "world_size": world_size}
    options = _options.checked({**place, "master": master, "coordinator": coordinator, **settings})
    options["join_timeout"] = _process_state.seconds(timeout)
    table = None if workers is None else _options.table(workers)
    _spare.await_assignment()
    session = _process_state.begin(
        lambda: _process_state.Session(_create_agent(options, table), allow_pickle, cuda_device)
    )
    try:
        _serving.serve(session)
        _stacks.install()
        _debugger.install(session)
        session.agent.start()
    except BaseException as error:
        _end(session, "rankwire.init() has failed: call it again")
        if isinstance(error, Error) and error.code in _CONFIG_CODES:
            raise _as_config_error(error) from None
        raise
    if hasattr(sys.modules.get("torch.distributed"), "ProcessGroup"):
        importlib.import_module("rankwire.torch._activity").install()


def _as_config_error(error: Error) -> Error:
    return from_status(error.code, str(error), error.ranks, ConfigError)


def _create_agent(options: dict[str, Any], table: Any) -> _native.Agent:
    try:
        return _native.Agent(options, table)
    except Error as error:
        raise _as_config_error(error) from None


def _end(session: _process_state.Session, reason: str) -> None:
    _process_state.end(session, reason)
    _serving.coroutines.stop()


def _stop(how: Callable[[_native.Agent], None]) -> None:
    session = _process_state.current()
    if _serving.current_call() is not None:
        raise _process_state.misuse("a handler cannot stop its worker: have the main thread do it")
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
    span = _process_state.seconds(timeout)
    _stop(lambda agent: agent.shutdown(float(span)))


def leave() -> None:
    """Leaves a running job in good order, without waiting for the others, who then `regroup`."""
    _stop(_native.Agent.leave)
