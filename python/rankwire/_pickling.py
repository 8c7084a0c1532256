"""Pickling code and exceptions, and reading the segments that pickle_segments.c lays out."""

from __future__ import annotations

import functools
import importlib.util
import io
import marshal
import pickle
import platform
import struct
import sys
import traceback
import weakref
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle

from rankwire import _native, _tensors, _torch_tensors
from rankwire._errors import Error, RemoteError, SerializationError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from typing_extensions import Buffer

# In a message with too many segments, those below this size are copied into the pickle.
_SMALL_SEGMENT = 64 * 1024
_MAX_SEGMENTS = 65536
# An out-of-band buffer's segment, offset and size.
_LOCATION = struct.Struct("=3Q")
# Its place in what a reducer returns.
_STATE_SETTER = 5

# For each class that has been sent or received as code: whether this process defined it.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

# An exception's pickle, its summary and its traceback.
Failure = tuple[bytes | None, str, str]


class Pickler(pickle.Pickler):
    """Unlike its base, it can be given a ``reducer_override``."""

    __slots__ = ("reducer_override",)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles what cannot be imported, such as a lambda, as its code."""

    reduce: Callable[[object], Any]
    shares_main: bool  # with the process that will read it

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            bytecode = importlib.util.MAGIC_NUMBER
            return _load_code, (platform.python_version(), bytecode, marshal.dumps(value))
        # cloudpickle would copy what the main script defines, and a copy has globals of its own.
        if self.shares_main and isinstance(value, type | FunctionType) and _is_in_main(value):
            return NotImplemented
        reduction = self.reduce(value)
        if reduction is not NotImplemented:
            return reduction
        reduction = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduction, tuple) and reduction[_STATE_SETTER:]:
            _is_original.setdefault(value, True)
            setter = functools.partial(_set_class_state, reduction[_STATE_SETTER])
            return *reduction[:_STATE_SETTER], setter
        return reduction


def _set_class_state(set_state: Callable[[type, Any], object], cls: type, state: object) -> None:
    """cloudpickle gives a class that comes back to its own process the methods of the copy, which
    see only copies of the globals."""
    if not _is_original.setdefault(cls, False):
        set_state(cls, state)


def _load_code(version: str, bytecode: bytes, data: bytes) -> Any:
    """To run another version's bytecode crashes the interpreter."""
    if bytecode != importlib.util.MAGIC_NUMBER:
        raise SerializationError(
            f"a lambda, a closure or a local class was sent as code from Python {version} to "
            f"Python {platform.python_version()}, which cannot run it: define it at the top of a "
            "module, or use one Python version on every worker"
        )
    return marshal.loads(data)


def main_is_interactive() -> bool:
    """Whether ``__main__`` is a REPL's or a notebook's, and not a script that other workers run."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return hasattr(sys, "ps1") and (script is None or "_pyrepl" in script)


def _is_in_main(value: type | FunctionType) -> bool:
    found: object = sys.modules["__main__"]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def describe(error: BaseException) -> str:
    # A SyntaxError's own line comes after the indented source that it quotes.
    lines = traceback.format_exception_only(error)
    return next((line for line in lines if not line.startswith(" ")), lines[0]).strip()


def dump_with_code(
    value: object,
    what: str,
    reduce: Callable[[object], Any],
    buffers: list[pickle.PickleBuffer],
    for_repl: bool,
) -> bytes:
    """The extension's second attempt, for a value on which the standard pickler has failed."""
    stream = io.BytesIO()
    pickler = _CodePickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.reduce, pickler.shares_main = reduce, not for_repl
    try:
        pickler.dump(value)
    except Exception as error:
        raise SerializationError(
            f"cannot pickle {what} ({describe(error)}): send plain data in its place"
        ) from error
    return stream.getvalue()


class _Nested:
    def __init__(self, segments: list[Buffer]) -> None:
        self._segments = segments

    def __reduce__(self) -> _tensors.Reduction:
        return _load, ([pickle.PickleBuffer(each) for each in self._segments],)


def nest(segments: list[Buffer], most: int) -> list[Buffer]:
    """Returns a message of the same value in at most so many segments."""
    apart: list[Buffer] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SMALL_SEGMENT or len(apart) + 2 >= most:
            return True
        apart.append(buffer)
        return False

    outer = pickle.dumps(_Nested(segments), protocol=5, buffer_callback=keep_in_band)
    return [outer, *apart, b""] if apart else [outer]


def dumps(value: object, what: str, most_segments: int = _MAX_SEGMENTS) -> list[Buffer]:
    """Pickles a value outside a call, where it can hold no remote reference."""
    segments = _native.dump(value, what)
    return segments if len(segments) <= most_segments else nest(segments, most_segments)


def raise_unreadable(error: BaseException, what: str) -> NoReturn:
    """Raises what the user should see of an error in unpickling."""
    try:
        # Our own errors, such as a missing GPU, already name their cause.
        if isinstance(error, Error) or not isinstance(error, Exception):
            raise error
        raise SerializationError(
            f"cannot unpickle {what} ({describe(error)}): every worker must be able to import the "
            "functions and classes in it, so define them at the top of a module, before init()"
        ) from error
    finally:
        del error  # Or this frame and the exception would keep each other alive.


def _load(segments: Sequence[Buffer]) -> Any:
    buffers = segments[1:-1]
    if buffers and segments[-1]:
        shared = [_torch_tensors.SharedMemory(each) for each in buffers]
        buffers = [
            shared[index].part(*part) for index, *part in _LOCATION.iter_unpack(segments[-1])
        ]
    return pickle.loads(segments[0], buffers=buffers)


def loads(segments: Sequence[Buffer], what: str) -> Any:
    try:
        return _load(segments)
    except Exception as error:
        raise_unreadable(error, what)


class _RemoteTraceback(Exception):  # noqa: N818
    """The cause of a remote exception, whose text Python then prints above it."""


class _AsBuiltin:
    """Pickles an exception as its built-in base would, since its own constructor may differ."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> _tensors.Reduction:
        kind = type(self._error)
        _, args, *state = _builtin_base(kind).__reduce__(self._error)
        return _rebuild_as_builtin, (kind, args, *state)


def _builtin_base(kind: type[BaseException]) -> Any:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _rebuild_as_builtin(
    kind: type[BaseException], args: tuple[object, ...], state: object = None
) -> Any:
    base = _builtin_base(kind)
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    base.__setstate__(error, state)
    return error


def _pickle_faithfully(error: BaseException) -> bytes | None:
    """Returns a pickle that loads as the same exception, or None if there is none."""
    # SystemExit and KeyboardInterrupt would end the caller, which is not what the callee meant.
    for candidate in (error, _AsBuiltin(error)) if isinstance(error, Exception) else ():
        try:
            (data,) = dumps(candidate, "the exception", most_segments=1)
            copy = loads([data], "the exception")
            if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                return bytes(data)
        except Exception:
            continue
    return None


def failure(error: BaseException, worker: str) -> Failure:
    """Returns an exception in a form that can be sent, and that keeps no frame alive."""
    trace = f'on worker "{worker}"\n' + "".join(traceback.format_exception(error)).rstrip()
    return _pickle_faithfully(error), describe(error), trace


def raise_failure(sent: Failure) -> NoReturn:
    data, summary, trace = sent
    try:
        error = RemoteError(summary) if data is None else loads([data], "the exception")
    except Error:
        error = RemoteError(summary)
    try:
        raise error from _RemoteTraceback(trace)
    finally:
        del error  # Or this frame and the exception would keep each other alive.
