"""A ``torch.distributed.Store`` over the job's store."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from rankwire import _groups, _store
from rankwire._errors import Error, Timeout, WorkerLost, from_status
from rankwire._store import Value
from rankwire.torch import _generation, _gloo, _prefix_store

T = TypeVar("T")

# C++ holds only its own half of a store, and nothing says when it lets go. Without the Python half,
# its calls would fail as "pure virtual". So a store is kept for two generations.
_alive: list[Store] = []


class Store(dist.Store):
    """Behaves as ``TCPStore`` does. It needs `rankwire.init`, and has no server or port of its own.

    All the stores of one generation share their keys, on every worker. After a `regroup` they
    refuse to work, and a new one starts empty. Once a member is lost, whatever may wait for a key
    raises an error that is both a ``DistStoreError`` and a `WorkerLost`.

    Args:
        timeout: The default of those waits.
        group: The group whose generation, members and keys those are; by default, the whole job.
    """

    def __init__(
        self,
        timeout: timedelta = timedelta(seconds=300),
        *,
        group: _groups.Group | str | None = None,
    ) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._generation = _generation.current(_groups.agent_of(group))
        _gloo.install()
        _prefix_store.install()
        _alive.append(self)
        if not dist.is_initialized():
            _release_old_stores()
            # Keys are named after this counter. A start that failed leaves it ahead of that of a
            # worker which has joined since.
            dist.distributed_c10d._world.group_count = 0

    def _key(self, key: str | bytes) -> str:
        return self._generation.prefix + (key.decode() if isinstance(key, bytes) else key)

    def _keys(self, keys: Sequence[str]) -> list[str]:
        if isinstance(keys, str | bytes):
            raise TypeError(f"give a list of keys, such as [{keys!r}]")
        return [self._key(key) for key in keys]

    @contextlib.contextmanager
    def _using(self) -> Iterator[_store.GenerationStore]:
        if not self._generation.is_current():
            raise dist.DistStoreError(
                f"this store belongs to generation {self._generation.number}, which a regroup, a "
                "shutdown or a fork has ended: make a new one"
            )
        try:
            yield self._generation.own_store
        except WorkerLost as error:
            raise from_status(error.code, str(error), error.ranks, _generation.MemberLost) from None
        except Error as error:
            kind = dist.DistNetworkError if error.code == "UNAVAILABLE" else dist.DistStoreError
            raise kind(str(error)) from error

    def _await(
        self,
        keys: Sequence[str],
        attempt: Callable[[_store.Store, list[str], float], T],
        timeout: timedelta | None = None,
    ) -> T:
        seconds = (self.timeout if timeout is None else timeout).total_seconds()
        doing = f"waiting for the keys {list(keys[:8])}"
        with self._using() as store:
            try:
                return attempt(store, self._keys(keys), max(seconds, 0) if seconds else math.inf)
            except Timeout:
                message = f"wait timeout after {seconds * 1000:.0f}ms, {doing}"
                raise dist.DistStoreError(message) from None
            except WorkerLost:
                self._generation.look_for_losses()
                self._generation.check_members(doing)
                raise

    def set(self, key: str, value: Value) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        with self._using() as store:
            store.multi_set(self._keys(keys), values)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._await(keys, _store.Store.multi_get)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await(keys, _store.Store.wait, timeout)

    def check(self, keys: Sequence[str]) -> bool:
        if hasattr(_prefix_store.probe, "keys"):
            _prefix_store.probe.keys += keys
            return False
        with self._using() as store:
            return store.check(self._keys(keys))

    def add(self, key: str, value: int) -> int:
        with self._using() as store:
            return store.add(self._key(key), value)

    def append(self, key: str, value: Value) -> None:
        with self._using() as store:
            store.append(self._key(key), value)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        with self._using() as store:
            value = store.compare_set(self._key(key), expected_value, desired_value)
        # As TCPStore answers for a key that is still missing.
        return _store._to_bytes(expected_value) if value is None else value

    def delete_key(self, key: str) -> bool:
        with self._using() as store:
            return store.delete(self._key(key))

    def list_keys(self) -> list[str]:
        return self._keys_under("")

    def _keys_under(self, prefix: str) -> list[str]:
        """Returns the rest of each key that has this prefix."""
        with self._using() as store:
            return store.list_keys(self._key(prefix))

    def num_keys(self) -> int:
        with self._using() as store:
            return store.count_keys(self._key(""))

    def queue_push(self, key: str, value: Value) -> None:
        with self._using() as store:
            store.queue_push(self._key(key), value)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        if block:
            return self._await([key], lambda store, keys, span: store.queue_pop(keys[0], span))
        with self._using() as store:
            item = store.queue_try_pop(self._key(key))
        if item is None:
            raise dist.QueueEmptyError(f"the queue {key!r} is empty")
        return item

    def queue_len(self, key: str) -> int:
        with self._using() as store:
            return store.queue_size(self._key(key))

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Store:
        """Returns a store with the same keys, whose timeout can be set apart."""
        with self._using():
            return Store(self.timeout, group=self._generation.group)

    # PyTorch's C++ looks these two up by its own names.
    deleteKey = delete_key  # noqa: N815
    getNumKeys = num_keys  # noqa: N815


def _release_old_stores() -> None:
    """Keeps those of the last two generations that had any, of the job and of the group."""
    stores = _alive.copy()
    generations = dict.fromkeys(each._generation for each in stores)
    recent = [each for each in generations if each.group is None][-2:]
    recent += [each for each in generations if each.group is not None][-2:]
    _alive[: len(stores)] = [each for each in stores if each._generation in recent]
