"""One generation's part of the job's store, and the loss that breaks it.

PyTorch's keys are "torch/GENERATION/KEY" in the job's store, or "torch:GROUP/GENERATION/KEY" for a
named group. "torch/GENERATION" counts the workers that have come, so that the first deletes the
keys of earlier generations.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import DistStoreError, PrefixStore

from rankwire import _native, _process_state
from rankwire._errors import Error, WorkerLost, from_status
from rankwire._store import GenerationStore, Store
from rankwire._workers import WorkerInfo

T = TypeVar("T")

# The seconds between checks for a loss, and for which a backend's error waits for one as its cause.
_POLL = 0.1
_LOSS_WAIT = 1.0


class MemberLost(WorkerLost, DistStoreError):  # noqa: N818
    """Is caught by handlers that were written for either library."""


class Generation:
    """The workers and the keys of one generation. Safe from any thread."""

    def __init__(self, session: _process_state.Session, agent: _native.Agent) -> None:
        self.session = session
        self.agent = agent
        self.group = None if agent is session.agent else agent.worker()[5]
        self._root = "torch" if self.group is None else f"torch:{self.group}"
        self.store = Store(session.agent)
        self.number = agent.generation()
        self.own_store = GenerationStore(agent, self.number)
        self.rank = agent.worker()[1]
        self.size = len(agent.workers())
        self.prefix = f"{self._root}/{self.number}/"
        self.groups_started = 0
        self.on_loss: Callable[[], None] | None = None
        self.abort_groups: Callable[[], None] | None = None
        # It gets the name of each process group that a collective is issued on.
        self.on_collective: Callable[[str], None] | None = None
        self._lost: list[WorkerInfo] = []

    def is_current(self) -> bool:
        try:
            return _process_state.peek() is self.session and self.agent.generation() == self.number
        except Error:  # Another thread has just shut down.
            return False

    def look_for_losses(self) -> None:
        """Reads the table, since a watcher may hear of a loss after the regroup that ended it."""
        with contextlib.suppress(Error):
            lost = [WorkerInfo(*row) for row in self.agent.lost_members()]
            if lost and self.is_current():
                first, self._lost = not self._lost, lost
                if first and self.on_loss:
                    self.on_loss()

    def check_members(self, doing: str) -> None:
        if lost := self._lost[:32]:
            who = ", ".join(f'rank {each.rank} ("{each.name}")' for each in lost)
            regroup = "rankwire.regroup()" if self.group is None else "the group's regroup()"
            message = f"lost {who} while {doing}: call {regroup}, and start a new group"
            raise from_status("WORKER_LOST", message, tuple(each.rank for each in lost), MemberLost)

    def run_in_thread(self, work: Callable[[], T], doing: str) -> T:
        """A loss abandons that thread: a backend's wait cannot be ended."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="rankwire-wait", daemon=True).start()
        while not concurrent.futures.wait([outcome], _POLL).done:
            self.check_members(doing)
        # It may have met a dead peer's closed socket before the coordinator could say who died.
        deadline = time.monotonic() + _LOSS_WAIT
        while isinstance(outcome.exception(), RuntimeError) and time.monotonic() < deadline:
            self.check_members(doing)
            time.sleep(_POLL)
        return outcome.result()

    def delete_earlier_keys(self) -> None:
        own = self.prefix.removesuffix("/")
        if self.own_store.add(own) == 1:
            self.own_store.delete_prefix(f"{self._root}/", but=own)


_lock = threading.Lock()
# Of the whole job, and of this worker's named group; by whether it is the first.
_latest: dict[bool, Generation] = {}


def _on_change(worker: tuple[object, ...], cause: str) -> None:
    for each in list(_latest.values()) if worker[4] == "LOST" else ():
        each.look_for_losses()


def current(agent: _native.Agent) -> Generation:
    """The first call in a generation may delete the keys of those before it."""
    session = _process_state.current()
    agent.await_membership(0.0)
    of_job = agent is session.agent
    with _lock:
        if all(each.session is not session for each in _latest.values()):
            _latest.clear()
            session.agent.watch(_on_change)
        last = _latest.get(of_job)
        if last is None or not last.is_current():
            latest = _latest[of_job] = Generation(session, agent)
            latest.look_for_losses()
            latest.delete_earlier_keys()
        return _latest[of_job]


def of_store(store: object) -> Generation | None:
    """Returns None unless one of our stores lies under the prefixes."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    found = getattr(store, "_generation", None)
    return found if isinstance(found, Generation) else None
