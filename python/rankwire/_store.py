"""The job's key-value store."""

from __future__ import annotations

from collections.abc import Iterable

from rankwire import _native, _process_state
from rankwire._errors import Timeout, WorkerLost, from_status

Value = bytes | bytearray | memoryview | str


class TimeoutAfterLoss(WorkerLost, Timeout):
    """A wait has timed out early, because nobody is left to set its key after a loss."""


def _to_bytes(value: Value) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a value is bytes or a str, not {type(value).__name__}: encode it first")
    return bytes(value)


class Store:
    """Bytes by key, held by the coordinator. It outlives a regroup, but not the job.

    `store` gives it. Every operation is atomic, and applied once. A `str` value is stored as UTF-8.
    A wait raises `Timeout` after `timeout` seconds, by default the call timeout. It does so sooner
    if nobody is left to set the key, and after a loss that error is a `WorkerLost` too.
    """

    # Unless it is 0, each request belongs to that generation of the agent's group.
    _generation = 0

    def __init__(self, agent: _native.Agent) -> None:
        self._agent = agent

    def _request(
        self,
        operation: str,
        keys: str | Iterable[str],
        values: Iterable[Value] = (),
        amount: int = 0,
        timeout: float | None = None,
    ) -> tuple[bool, int, list[bytes]]:
        try:
            return self._agent.store(
                operation,
                tuple(keys)
                if isinstance(keys, Iterable) and not isinstance(keys, str | bytes)
                else (keys,),
                tuple(map(_to_bytes, values)),
                amount,
                _process_state.seconds(timeout),
                self._generation,
            )
        except Timeout as error:
            if not error.ranks:
                raise
            raise from_status(error.code, str(error), error.ranks, TimeoutAfterLoss) from None

    def set(self, key: str, value: Value) -> None:
        """Sets a key's value."""
        self._request("set", [key], [value])

    def multi_set(self, keys: Iterable[str], values: Iterable[Value]) -> None:
        """Sets the values of several keys at one instant."""
        if isinstance(values, Value):
            raise TypeError("multi_set takes a list of values, one for each key")
        self._request("set", keys, values)

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Returns a key's value, once it has one."""
        return self._request("get", [key], timeout=timeout)[2][0]

    def multi_get(self, keys: Iterable[str], timeout: float | None = None) -> list[bytes]:
        """Returns the values of several keys, once all have one."""
        return self._request("get", keys, timeout=timeout)[2]

    def check(self, keys: str | Iterable[str]) -> bool:
        """Returns whether each key has a value, or a queue that is not empty."""
        return self._request("check", keys)[0]

    def wait(self, keys: str | Iterable[str], timeout: float | None = None) -> None:
        """Waits until `check` would return True."""
        self._request("wait", keys, timeout=timeout)

    def add(self, key: str, amount: int = 1) -> int:
        """Adds to a value that is kept as decimal text, and returns the sum. A missing one is 0."""
        return self._request("add", [key], amount=amount)[1]

    def append(self, key: str, value: Value) -> None:
        """Appends to a value. A missing one counts as empty."""
        self._request("append", [key], [value])

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes | None:
        """Sets `desired` if the value is `expected`, where a missing one counts as empty.

        Returns the value afterwards, or None if there is none.
        """
        return next(iter(self._request("compare_set", [key], [expected, desired])[2]), None)

    def delete(self, key: str) -> bool:
        """Deletes a key's value, and returns whether it had one."""
        return self._request("delete", [key])[0]

    def key_count(self) -> int:
        """Returns how many keys have a value."""
        return self._request("key_count", [])[1]

    def queue_push(self, key: str, value: Value) -> None:
        """Adds an item to the queue that each key has beside its value."""
        self._request("queue_push", [key], [value])

    def queue_pop(self, key: str, timeout: float | None = None) -> bytes:
        """Takes the oldest item, once there is one."""
        return self._request("queue_pop", [key], timeout=timeout)[2][0]

    def queue_try_pop(self, key: str) -> bytes | None:
        """Takes the oldest item, or returns None if there is none."""
        return next(iter(self._request("queue_try_pop", [key])[2]), None)

    def queue_size(self, key: str) -> int:
        """Returns how many items the queue holds."""
        return self._request("queue_size", [key])[1]


class GenerationStore(Store):
    """The same keys, for one generation. A regroup ends it, and a loss ends its waits."""

    def __init__(self, agent: _native.Agent, generation: int) -> None:
        super().__init__(agent)
        self._generation = generation

    def list_keys(self, prefix: str) -> list[str]:
        """Returns the rest of each key that has this prefix and a value, in order."""
        return sorted(each.decode() for each in self._request("list_keys", [prefix])[2])

    def count_keys(self, prefix: str) -> int:
        return self._request("key_count", [prefix])[1]

    def delete_prefix(self, prefix: str, but: str) -> None:
        self._request("delete_prefix", [prefix, but])


def peek(store: Store, key: str) -> bytes | None:
    """Returns a key's value or None, without waiting. Unlike `check`, it ignores queues."""
    return store.compare_set(key, "-", "-")


def store() -> Store:
    """Returns the job's store."""
    return Store(_process_state.current().agent)
