"""Calls and remote references, with PyTorch's signatures."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import rankwire
from rankwire import _pickling, _process_state
from rankwire.torch.rpc import _futures, _group, _unsupported
from rankwire.torch.rpc._group import WorkerInfo
from rankwire.torch.rpc.constants import UNSET_RPC_TIMEOUT
from rankwire.torch.rpc.functions import _MARK

T = TypeVar("T")
Function = Callable[..., Any]
Target = str | int | WorkerInfo
Args = Iterable[Any] | None
Kwargs = Mapping[str, Any] | None
# The extension's first arguments: to, fn, args, kwargs, timeout and label.
_Call = tuple[str | int, Function, Args, Kwargs, float, object]

# The futures that `api._wait_all` is to wait for.
collected: contextvars.ContextVar[list[_futures.Future] | None] = contextvars.ContextVar(
    "collected", default=None
)


def _prepare(
    to: Target, func: Function, args: Args, kwargs: Kwargs, timeout: float, label: object
) -> _Call:
    group = _group.current()
    if not callable(func):
        raise TypeError(f"func must be callable, not {func!r}")
    marked = getattr(func, _MARK, None)
    _unsupported.refuse_script(func if marked is None else marked)
    if marked is not None:
        func, args, kwargs = _futures.defer, (func, tuple(args or ()), dict(kwargs or {})), None
    seconds = _process_state.seconds(group.seconds(timeout))
    return group.target(to), func, args, kwargs, seconds, label


def _raise_as_pytorch(error: Exception) -> NoReturn:
    """Arguments that cannot be pickled raise pickle's own error, as they do in PyTorch."""
    try:
        if isinstance(error, rankwire.SerializationError) and str(error).startswith(
            "cannot pickle"
        ):
            cause = error.__cause__
            if cause is not None and not isinstance(cause, _pickling._RemoteTraceback):
                cause.add_note(str(error))
                raise cause from None
        raise _futures.as_pytorch_raises(error)
    finally:
        error = cause = None  # type: ignore[assignment]  # No cycle through this frame.


def _fails_later(error: Exception) -> bool:
    """Whether PyTorch would have started the call, so that programs look for this in its result."""
    return _group.is_departure(error) or isinstance(error, rankwire.Timeout)


def _call_sync(call: _Call) -> Any:
    session = _process_state.current()
    try:
        return session.agent.call(*call, session.allow_pickle, False, False)
    except Exception as error:
        _raise_as_pytorch(error)


def _call_async(call: _Call) -> _futures.Future:
    session = _process_state.current()
    try:
        future = _futures.following(
            session.agent.start_call(*call, session.allow_pickle, False, False)
        )
    except rankwire.Error as error:
        if not _fails_later(error):
            _raise_as_pytorch(error)
        future = _futures.failed(error)
    if (futures := collected.get()) is not None:
        futures.append(future)
    return future


def _call_remote(call: _Call) -> RRef[Any]:
    try:
        return RRef._remote(*call)
    except rankwire.Error as error:
        if not _fails_later(error):
            _raise_as_pytorch(error)
        return RRef._failed(call[0], error)


def rpc_sync(
    to: Target,
    func: Function,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs ``func(*args, **kwargs)`` on a worker, and returns its result.

    Args:
        to: A name, a rank or a `WorkerInfo`.
        func: Any callable but TorchScript.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        timeout: Seconds; 0 for no limit, and -1 for the options' ``rpc_timeout``.

    Raises:
        ValueError: `func` raised one. So too TypeError.
        RuntimeError: Any other failure, such as `rankwire.Timeout` and `rankwire.WorkerLost`.
    """
    return _call_sync(_prepare(to, func, args, kwargs, timeout, func))


def rpc_async(
    to: Target,
    func: Function,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> _futures.Future:
    """Starts a call as `rpc_sync` does, and returns a ``torch.futures.Future``.

    The arguments are copied, and may be changed as soon as this returns.
    """
    return _call_async(_prepare(to, func, args, kwargs, timeout, func))


def remote(
    to: Target,
    func: Function,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Starts a call as `rpc_async` does, and returns a reference to its result, which stays there.

    If the call fails, using the reference raises.
    """
    return _call_remote(_prepare(to, func, args, kwargs, timeout, func))


def _run_method(ref: RRef[Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def run(value: object) -> Any:
        try:
            method = getattr(value, name)
        except AttributeError as error:
            raise _futures.MissingMethodError(str(error)) from None
        if hasattr(method, _MARK):
            return _futures.defer(method, args, kwargs)
        return method(*args, **kwargs)

    return ref._then(run)


class RRef(rankwire.RRef[T]):
    """A reference to an object on some worker, which is freed when no holder is left.

    ``RRef(value)`` makes one that this worker owns. Timeouts are as for `rpc_sync`.
    """

    def __init__(self, value: T, type_hint: Any = None) -> None:
        _group.current()
        super().__init__(value)

    def owner(self) -> WorkerInfo:  # type: ignore[override]
        """Returns the worker that has the object."""
        return _group.current().info(super().owner())

    def owner_name(self) -> str:
        """Returns its name."""
        name = super().owner_name()
        return _group.current().rpc_names.get(name, name)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:  # type: ignore[override]
        """Returns a copy of the object; on its owner, the object itself."""
        return super().to_here(_group.current().seconds(timeout))

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:  # type: ignore[override]
        """``ref.rpc_sync().name(...)`` runs that method on the owner, and returns its result."""
        return super().rpc_sync(_group.current().seconds(timeout))

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:  # type: ignore[override]
        """As `rpc_sync`, but the method returns a ``torch.futures.Future``."""
        return super().rpc_async(_group.current().seconds(timeout))

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:  # type: ignore[override]
        """As `rpc_sync`, but the method returns an `RRef`."""
        return super().remote(_group.current().seconds(timeout))

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> NoReturn:
        """Raises NotImplementedError: distributed autograd is out of scope."""
        _unsupported.refuse_autograd()

    def _call_method(self, how: str, method: Any, timeout: Any) -> Any:
        try:
            self._check_owner()
        except rankwire.WorkerLost as error:
            if how != "rpc_async":
                raise
            return _futures.failed(error)
        label = f"RRef.{method[0]}"
        call = _prepare(self.owner_name(), _run_method, (self, *method), None, timeout, label)
        return {"rpc_sync": _call_sync, "rpc_async": _call_async, "remote": _call_remote}[how](call)


# In PyTorch this is the type that `remote` returns, which programs test for.
PyRRef = RRef
