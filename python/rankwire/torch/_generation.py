"""One generation's part of the job's store, and the loss that breaks it.

The job's store cannot list keys, so each worker keeps an index of those that it has written:

    torch/GENERATION/KEY      a key of PyTorch's
    torch/GENERATION:RANK     that rank's index: keys, each ended by a NUL
    torch/GENERATION          a queue of the indexes, which a later generation's workers share out
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from torch.distributed import DistStoreError, PrefixStore

from rankwire import _process_state
from rankwire._errors import Error, WorkerLost, from_status
from rankwire._store import Store
from rankwire._workers import WorkerInfo

# An index is not searched for deleted keys until it has this many.
_SMALL_INDEX = 256

# The seconds between checks for a loss, and for which a backend's error waits for one as its cause.
_POLL = 0.1
_LOSS_WAIT = 1.0


class MemberLost(WorkerLost, DistStoreError):  # noqa: N818
    """Is caught by handlers that were written for either library."""


def _encode(keys: Iterable[str]) -> str:
    return "".join(f"{key}\0" for key in keys)


class Generation:
    """The workers and the keys of one generation. Safe from any thread."""

    def __init__(self, session: _process_state.Session) -> None:
        self.session = session
        self.store = Store(session.agent)
        self.number = session.agent.generation()
        self.rank = session.agent.worker()[1]
        self.size = len(session.agent.workers())
        self.prefix = f"torch/{self.number}/"
        self.groups_started = 0
        self.on_loss: Callable[[], None] | None = None
        self._lost: list[WorkerInfo] = []
        self._index_lock = threading.Lock()
        self._index: set[str] = set()
        self._index_limit = _SMALL_INDEX
        self._announced = False

    def is_current(self) -> bool:
        try:
            return (
                _process_state.peek() is self.session
                and self.session.agent.generation() == self.number
            )
        except Error:  # Another thread has just shut down.
            return False

    def look_for_losses(self) -> None:
        """Reads the table, since a watcher may hear of a loss after the regroup that ended it."""
        with contextlib.suppress(Error):
            table = map(WorkerInfo._make, self.session.agent.workers())
            lost = [each for each in table if each.state == "LOST"]
            if lost and self.is_current():
                first, self._lost = not self._lost, lost
                if first and self.on_loss:
                    self.on_loss()

    def check_members(self, doing: str) -> None:
        if lost := self._lost[:32]:
            who = ", ".join(f'rank {each.rank} ("{each.name}")' for each in lost)
            message = f"lost {who} while {doing}: call rankwire.regroup(), and start a new group"
            raise from_status("WORKER_LOST", message, tuple(each.rank for each in lost), MemberLost)

    def connect(self, connect: Callable[[], None], doing: str) -> None:
        """Runs `connect` in a thread, which a loss abandons: a backend's wait cannot be ended."""
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def run() -> None:
            try:
                connect()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="rankwire-connect", daemon=True).start()
        while not concurrent.futures.wait([outcome], _POLL).done:
            self.check_members(doing)
        # It may have met a dead peer's closed socket before the coordinator could say who died.
        deadline = time.monotonic() + _LOSS_WAIT
        while isinstance(outcome.exception(), RuntimeError) and time.monotonic() < deadline:
            self.check_members(doing)
            time.sleep(_POLL)
        outcome.result()

    @contextlib.contextmanager
    def writing(self, keys: Iterable[str]) -> Iterator[None]:
        """Indexes keys before they are written, so that not even a kill leaves one unlisted."""
        with self._index_lock:
            if len(self._index) >= self._index_limit:
                self._forget_deleted()
            if fresh := set(keys) - self._index:
                self.store.check(fresh)  # It refuses what cannot be a key.
                if not self._announced:
                    self.store.queue_push(f"torch/{self.number}", self._index_of(self.rank))
                    self._announced = True
                self.store.append(self._index_of(self.rank), _encode(fresh))
                self._index |= fresh
            yield

    def keys(self) -> list[str]:
        """Returns those that have a value, without the prefix."""
        written = {key for rank in range(self.size) for key in self._read(self._index_of(rank))}
        kept = (key for key in written if self._peek(key) is not None)
        return sorted(key.removeprefix(self.prefix) for key in kept)

    def delete_keys_of(self, earlier: int) -> None:
        while (index := self.store.queue_try_pop(f"torch/{earlier}")) is not None:
            for key in self._read(index.decode()):
                self.store.delete(key)
                while self.store.queue_try_pop(key) is not None:
                    pass
            self.store.delete(index.decode())

    def _index_of(self, rank: int) -> str:
        return f"torch/{self.number}:{rank}"

    def _peek(self, key: str) -> bytes | None:
        """Returns a key's value or None, without waiting. Unlike `check`, it ignores queues."""
        return self.store.compare_set(key, "-", "-")

    def _read(self, index: str) -> list[str]:
        return (self._peek(index) or b"").decode().split("\0")[:-1]

    def _forget_deleted(self) -> None:
        self._index = set(filter(self.store.check, self._index))
        self.store.set(self._index_of(self.rank), _encode(self._index))
        self._index_limit = max(_SMALL_INDEX, 2 * len(self._index))


_lock = threading.Lock()
_latest: Generation | None = None


def _on_change(worker: tuple[object, ...], cause: str) -> None:
    if _latest is not None and worker[-1] == "LOST":
        _latest.look_for_losses()


def current() -> Generation:
    """The first call in a generation helps to delete the keys of those before it."""
    global _latest  # noqa: PLW0603
    session = _process_state.current()
    with _lock:
        if _latest is None or not _latest.is_current():
            if _latest is not None and _latest.session is session:
                oldest = _latest.number
            else:
                oldest = 1
                session.agent.watch(_on_change)
            _latest = Generation(session)
            _latest.look_for_losses()
            for earlier in range(oldest, _latest.number):
                _latest.delete_keys_of(earlier)
        return _latest


def of_store(store: object) -> Generation | None:
    """Returns None unless one of our stores lies under the prefixes."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    found = getattr(store, "_generation", None)
    return found if isinstance(found, Generation) else None
