"""Calls and remote references, with PyTorch's signatures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import rankwire
from rankwire import _process_state
from rankwire.torch.rpc import _futures, _group, _unsupported
from rankwire.torch.rpc._group import UNSET_TIMEOUT, WorkerInfo
from rankwire.torch.rpc.functions import _MARK

T = TypeVar("T")
Function = Callable[..., Any]
Target = str | int | WorkerInfo
Args = Iterable[Any] | None
Kwargs = Mapping[str, Any] | None
# The extension's first arguments: to, fn, args, kwargs, timeout and label.
_Call = tuple[str | int, Function, Args, Kwargs, float, object]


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


def _call_sync(call: _Call) -> Any:
    session = _process_state.current()
    try:
        return session.agent.call(*call, session.allow_pickle, False, False)
    except Exception as error:
        if _futures.as_pytorch_raises(error) is error:
            raise
        raise _futures.as_pytorch_raises(error) from error


def _call_async(call: _Call) -> _futures.Future:
    session = _process_state.current()
    try:
        started = session.agent.start_call(*call, session.allow_pickle, False, False)
    except (rankwire.WorkerLost, rankwire.Timeout) as error:
        return _futures.failed(error)  # Programs look for these around wait().
    return _futures.following(started)


def rpc_sync(
    to: Target,
    func: Function,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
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
    timeout: float = UNSET_TIMEOUT,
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
    timeout: float = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Starts a call as `rpc_async` does, and returns a reference to its result, which stays there.

    If the call fails, using the reference raises.
    """
    return RRef._remote(*_prepare(to, func, args, kwargs, timeout, func))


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

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:  # type: ignore[override]
        """Returns a copy of the object; on its owner, the object itself."""
        return super().to_here(_group.current().seconds(timeout))

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:  # type: ignore[override]
        """``ref.rpc_sync().name(...)`` runs that method on the owner, and returns its result."""
        return super().rpc_sync(_group.current().seconds(timeout))

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:  # type: ignore[override]
        """As `rpc_sync`, but the method returns a ``torch.futures.Future``."""
        return super().rpc_async(_group.current().seconds(timeout))

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:  # type: ignore[override]
        """As `rpc_sync`, but the method returns an `RRef`."""
        return super().remote(_group.current().seconds(timeout))

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> NoReturn:
        """Raises NotImplementedError: distributed autograd is out of scope."""
        _unsupported.refuse_autograd()

    def _call_method(self, how: str, method: Any, timeout: Any) -> Any:
        self._check_owner()
        label = f"RRef.{method[0]}"
        call = _prepare(self.owner_name(), _run_method, (self, *method), None, timeout, label)
        if how == "remote":
            return RRef._remote(*call)
        return _call_sync(call) if how == "rpc_sync" else _call_async(call)


# In PyTorch this is the type that `remote` returns, which programs test for.
PyRRef = RRef
