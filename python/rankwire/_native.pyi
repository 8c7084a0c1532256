"""The C library. A timeout is in seconds, with 0 for the default."""

from collections.abc import Callable
from typing import Any, TypeAlias, final

from typing_extensions import Buffer

_Row: TypeAlias = tuple[str, int, str, int, str]

@final
class Memory:
    """Writable bytes: a segment that has arrived, or a part of an object that is being sent."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...

@final
class Pending:
    def wait(self, seconds: float, /) -> bool: ...
    def result(self) -> list[Memory]: ...
    def cancel(self) -> bool: ...

@final
class Call:
    def reply(self, segments: list[Buffer], copy: bool, /) -> None: ...
    def fail(self, code: int, message: bytes, /) -> None: ...
    def caller(self) -> tuple[str | None, str, str, str]: ...
    def time_left(self) -> float: ...
    def cancelled(self) -> bool: ...

@final
class Agent:
    def __new__(cls, **options: Any) -> Agent: ...
    def start(self) -> None: ...
    def shutdown(self, timeout: float, /) -> None: ...
    def leave(self) -> None: ...
    def close(self) -> None:
        """Frees an agent that is not running, once its handlers have returned."""

    def worker(self, name: str | None = ..., rank: int = ..., /) -> _Row: ...
    def workers(self) -> list[_Row]: ...
    def watch(self, callback: Callable[[_Row, str], object], /) -> None: ...
    def progress(self, name: str | None, value: int, /) -> None: ...
    def generation(self) -> int: ...
    def regroup(self, min_workers: int, timeout: float, /) -> int: ...
    def register(self, name: str, handler: Callable[[Call, list[Memory], bool], object], /) -> None:
        """The handler's last argument says whether the caller is a member of the job."""

    def call(
        self,
        name: str | None,
        rank: int,
        function: str,
        segments: list[Buffer],
        copy: bool,
        timeout: float,
        /,
    ) -> list[Memory]: ...
    def start_call(
        self,
        name: str | None,
        rank: int,
        function: str,
        segments: list[Buffer],
        copy: bool,
        timeout: float,
        done: Callable[[Pending], object],
        /,
    ) -> Pending: ...
    def barrier(self, name: str | None, timeout: float, /) -> None: ...
    def all_gather(
        self, name: str | None, value: list[Buffer], timeout: float, /
    ) -> list[Memory]: ...
    def broadcast(
        self, name: str | None, value: list[Buffer], timeout: float, root: int, /
    ) -> list[Memory]: ...
    def store(
        self,
        operation: str,
        keys: tuple[str, ...],
        values: tuple[bytes, ...],
        amount: int,
        timeout: float,
        /,
    ) -> tuple[bool, int, list[bytes]]: ...

def memory_at(address: int, size: int, owner: object, /) -> Memory:
    """The bytes at `address`, which `owner` keeps valid."""

def retire() -> None:
    """From now on, the library's threads stay out of the interpreter."""
