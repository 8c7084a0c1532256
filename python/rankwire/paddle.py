"""Stands in for ``paddle.distributed.rpc``: ``import rankwire.paddle as rpc``.

It does not need Paddle. docs/paddle.md lists the differences.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import rankwire
from rankwire import _process_state
from rankwire._errors import config_error

__all__ = [
    "get_all_worker_infos",
    "get_current_worker_info",
    "get_worker_info",
    "init_rpc",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, rank and address."""

    name: str
    rank: int
    ip: str
    port: int

    def __repr__(self) -> str:
        return f"{{name: {self.name}, rank: {self.rank}, ip: {self.ip}, port: {self.port}}}"


def _join_timeout() -> float | None:
    text = os.environ.get("FLAGS_stop_check_timeout", "").strip()  # noqa: SIM112
    try:
        timeout = float(text) if text else None
    except ValueError:
        timeout = math.nan
    if timeout is not None and not timeout > 0:
        message = f"FLAGS_stop_check_timeout is {text!r}: use a positive number of seconds"
        raise config_error(message)
    return timeout


def init_rpc(
    name: str,
    rank: int | None = None,
    world_size: int | None = None,
    master_endpoint: str | None = None,
) -> None:
    """Joins the job, and returns when every worker has.

    What is not given comes from ``PADDLE_TRAINER_ID``, ``PADDLE_TRAINERS_NUM`` and
    ``PADDLE_MASTER_ENDPOINT``. ``PADDLE_WORKER_ENDPOINT`` is where this worker listens, and
    ``FLAGS_stop_check_timeout`` how many seconds it waits.
    """
    rankwire.init(name, rank, world_size, master=master_endpoint, timeout=_join_timeout())


def rpc_sync(
    to: str,
    fn: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1,
) -> Any:
    """Runs `fn` on the worker named `to`, and returns its result.

    `timeout` is in seconds, and 0 or less means none.
    """
    session, seconds = _process_state.current(), _seconds(timeout)
    return session.agent.call(to, fn, args, kwargs, seconds, fn, session.allow_pickle, False, False)


def rpc_async(
    to: str,
    fn: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1,
) -> rankwire.Future[Any]:
    """Starts a call as `rpc_sync` does. The future's ``wait()`` gives the result.

    As with Paddle, the arguments are copied, and may be changed as soon as this returns.
    """
    session, seconds = _process_state.current(), _seconds(timeout)
    return session.agent.start_call(  # type: ignore[no-any-return]
        to, fn, args, kwargs, seconds, fn, session.allow_pickle, False, False
    )


def _seconds(timeout: float) -> float:
    return math.inf if timeout <= 0 else timeout


def shutdown() -> None:
    """Serves until every worker has called this and no call is in flight, then stops."""
    rankwire.shutdown()


def get_worker_info(name: str) -> WorkerInfo:
    """Returns the worker of this name."""
    return WorkerInfo(*rankwire.worker(name)[:4])


def get_all_worker_infos() -> list[WorkerInfo]:
    """Returns every worker, in rank order."""
    return [WorkerInfo(*each[:4]) for each in rankwire.workers()]


def get_current_worker_info() -> WorkerInfo:
    """Returns this worker."""
    return WorkerInfo(*rankwire.me()[:4])
