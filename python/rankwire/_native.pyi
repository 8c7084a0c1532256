"""The types of the extension in python/native. A timeout is in seconds, with 0 for the default."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, final

from typing_extensions import Buffer

PICKLE_FUNCTION: str
# The numbers of the pickled calls whose replies may yet be read.
AWAITED: set[int]

_Args: TypeAlias = Iterable[Any] | None
_Kwargs: TypeAlias = Mapping[str, Any] | None
_Row: TypeAlias = tuple[str, int, str, int, str, str | None]
# A ring's id, its members as C ints, and its root.
_Ring: TypeAlias = tuple[int, bytes | None, int]
# to, fn, args, kwargs, timeout, label, allow_pickle, raw, internal, and perhaps a serial key.
_CallArguments: TypeAlias = tuple[
    object, object, _Args, _Kwargs, float | None, object, bool, bool, bool, *tuple[int, ...]
]
# A communicator's rank, size and device.
_Place: TypeAlias = tuple[int, int, int]

@final
class Memory:
    """Writable bytes: a segment that has arrived, or a part of an object that is being sent."""

    owner: object

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...

class Pending:
    """The base of `Future`, which also gives it `result`, `wait` and `done`."""

    def _complete(self, timeout: float | None, /) -> None:
        """Waits for the call, and reads its reply unless another thread has begun to."""

    def _waiting(self) -> Wait:
        """For a wait that is not the library's own, such as an ``await``."""

    def _watch(self) -> None:
        """Has the outcome given to `set_result` or `_fail`, now or when there is one. Only once."""

    def _cancel(self) -> bool: ...

@final
class Call:
    def segments(self) -> list[Memory]: ...
    def run(self, later_types: tuple[type, ...], /) -> Any:
        """Runs a pickled request, and replies. A result of these types is returned instead."""

    def number(self) -> int:
        """Returns the number under which the caller has it in `AWAITED`. It is set by `run`."""

    def reply(self, segments: list[Buffer], /) -> None: ...
    def succeed(self, result: object, /) -> None: ...
    def fail(self, code: int, message: bytes, /) -> None: ...
    def caller(self) -> tuple[str | None, str, str, str]: ...
    def time_left(self) -> float: ...
    def cancelled(self) -> bool: ...

@final
class Comm:
    def acquire(self) -> int: ...
    def release(self, timeout: float, /) -> None:
        """Must follow each `acquire` that returned, once."""

    def wait(self, stream: int, timeout: float, /) -> None: ...
    def check(self) -> None: ...
    def renew(self, timeout: float, /) -> _Place: ...
    def close(self) -> None: ...

@final
class Wait:
    """Shows in `rankwire status` until its ``with`` block ends, or it is freed."""

    def __enter__(self) -> Wait: ...
    def __exit__(self, *exception: object) -> None: ...

class Agent:
    def __new__(
        cls, options: dict[str, Any], workers: list[tuple[str, int, str]] | None, /
    ) -> Agent: ...
    def start(self) -> None: ...
    def shutdown(self, timeout: float, /) -> None: ...
    def leave(self) -> None: ...
    def close(self) -> None:
        """Frees an agent that is not running, once its handlers and communicators have ended."""

    def worker(self, name: str | None = ..., rank: int = ..., /) -> _Row: ...
    def workers(self, group: str | None = ..., /) -> list[_Row]: ...
    def lost_members(self) -> list[_Row]:
        """Returns those of the generation that are lost, whether they have been replaced or not."""

    def group(self) -> Agent | None:
        """Returns the agent as a member of its named group, as ``rw_agent_group`` does."""

    def call_timeout(self) -> float: ...
    def watch(self, callback: Callable[[_Row, str], object], /) -> None: ...
    def progress(self, name: str | None, value: int, /) -> None: ...
    def enter_group(self, group: int, rank: int, sequence: int, operation: str | None, /) -> None:
        """As ``rw_activity_enter``. This and the next three do nothing once the agent is closed."""

    def leave_group(self, group: int, /) -> None: ...
    def wait_in_group(
        self, group: int, sequence: int, operation: str, peer: int, deadline: float, main: bool, /
    ) -> Wait:
        """`sequence` is 0 for a send or a receive. `deadline` is by ``time.monotonic``, or 0."""

    def set_breakpoint(self, stopped: bool, /) -> None: ...
    def serve_debugger(self, handler: Callable[[bytes], tuple[int, bytes]], /) -> None: ...
    def debug_flags(self) -> dict[str, str] | None: ...
    def call_chosen(self, choose: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def generation(self) -> int: ...
    def regroup(self, min_workers: int, timeout: float, /) -> int: ...
    def register(
        self, name: str, handler: Callable[[Call, bool], object], workers_only: bool, /
    ) -> None:
        """The handler's last argument says whether the caller is a member of the job."""

    def call(self, *arguments: *_CallArguments) -> Any:
        """As `rpc_sync`. `label` names a pickled call in errors and metrics: it is a str, or the
        function to name it after. An `internal` call waits behind none of the program's."""

    def start_call(self, *arguments: *_CallArguments) -> Any:
        """As `call`, but returns a `Future`."""

    def await_membership(self, timeout: float, /) -> None: ...
    def barrier(self, name: str | None, timeout: float, /) -> None: ...
    def all_gather(
        self, name: str | None, value: list[Buffer], timeout: float, /
    ) -> list[list[Memory]]: ...
    def broadcast(
        self, name: str | None, value: list[Buffer], timeout: float, root: int, /
    ) -> list[list[Memory]]: ...
    def small_value_limit(self, all_gather: bool, /) -> int: ...
    def publish(self, name: str, value: list[Buffer], timeout: float = ..., /) -> int:
        """With a timeout, it publishes this member's shard."""

    def fetch(
        self, name: str, newer_than: int, timeout: float, /
    ) -> tuple[int, bool, list[list[Memory]]]:
        """Returns the version, whether it is in shards, and each shard or the one value."""

    def unpublish(self, name: str, /) -> None: ...
    def abort_collective(self, name: str | None, cause: bytes, for_value: bool, /) -> None: ...
    def store(
        self,
        operation: str,
        keys: tuple[str, ...],
        values: tuple[bytes, ...],
        amount: int,
        timeout: float,
        generation: int,
        /,
    ) -> tuple[bool, int, list[bytes]]: ...
    def unique_ids(self, ring: _Ring, count: int, timeout: float, /) -> list[bytes]: ...
    def share_ids(self, ring: _Ring, own: list[Buffer], timeout: float, /) -> list[bytes]: ...
    def comm(self, ring: _Ring, device: int, timeout: float, /) -> tuple[Comm, _Place]: ...
    def cuda_device(self) -> int: ...
    def interface(self) -> tuple[str, str | None]:
        """Returns the `ifname` setting or "", and the NCCL_SOCKET_IFNAME to set for it, if any."""

def set_hooks(source: object, /) -> None: ...
def memory_at(address: int, size: int, owner: object, /) -> Memory:
    """A tensor's bytes at `address`, which `owner` keeps valid."""

def memory_in(storage: object, offset: int, size: int, /) -> Memory:
    """Bytes of a PyTorch storage. Using them raises ValueError if it no longer has them."""

def address_of(memory: Buffer, /) -> int: ...
def span(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, /
) -> tuple[int, int, bool]:
    """Returns the bytes that hold a tensor, and whether they are mostly gaps.

    The first result is where they start, counted from the first element. Strides count elements.
    """

def reduce_array(array: object, /) -> Any: ...
def reduce_ordered_dict(value: object, /) -> Any: ...
def reduce_tensor(
    strided: object, flags_of: Callable[[Any], object], is_parameter: bool, tensor: object, /
) -> Any: ...
def knows_storage(storage: int, address: int, size: int, /) -> bool:
    """Returns whether the ``c10::StorageImpl`` of a new CPU tensor is laid out as expected."""

def fill_storage(storage: int, memory: Buffer, /) -> None:
    """Frees the memory of such a storage, and gives it what `lasting_memory` returns."""

def lasting_memory(memory: Buffer, /) -> Memory:
    """Returns the same bytes if they are a segment that has arrived, or else a copy."""

def dump(value: object, what: str, /) -> list[Buffer]:
    """Returns the segments of a value that holds no remote reference."""

def become_event_loop() -> None:
    """Marks this thread as serving many calls at once, so its own calls never queue behind them."""

def cuda_download(address: int, size: int, stream: int, /) -> list[Memory]: ...
def cuda_upload(source: Buffer, address: int, stream: int, /) -> None: ...
def cuda_upload_stream(device: int, /) -> int: ...
def read_replies(numbers: set[int] | None = ..., /) -> None:
    """Reads the replies that have arrived for futures, and that nobody has asked for yet."""

def run_blocking(wait: Callable[[], Any], /) -> Any:
    """Runs a wait that is not Rankwire's. A handler gives up its slot meanwhile."""

def warn(message: str, /) -> None:
    """Logs as the library does."""

def serve_stacks(
    describe: Callable[[dict[int, Any]], bytes],
    register_dump: Callable[[], int],
    main_thread: int,
    standard_library: bytes,
    package: bytes,
    /,
) -> None:
    """Has this process's agents answer `rankwire stack`. It may call `register_dump` once."""

def signal_is_unused(number: int, /) -> bool:
    """Whether it has the default action, and this thread does not block it."""

def stop_callbacks() -> None:
    """From now on, the library's threads stay out of the interpreter."""
