"""Python objects as lists of segments: a pickle, and then its out-of-band buffers."""

from __future__ import annotations

import io
import pickle
import sys
import traceback
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle

from rankwire import _tensors
from rankwire._errors import Error, RemoteError, SerializationError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from typing_extensions import Buffer

# A smaller buffer is cheaper to copy than to keep apart.
_SMALLEST_SEGMENT = 1024
_MAX_SEGMENTS = 65536

# An exception's pickle, its summary and its traceback.
Failure = tuple[bytes | None, str, str]


class Carried:
    """What only a call can carry: a remote reference."""

    def _reduce_in_call(self, index: int) -> Any:
        """`index` is its place in the message's list."""
        raise NotImplementedError


def _carry(value: Carried, carried: list[Carried] | None) -> Any:
    if carried is None:
        return NotImplemented
    carried.append(value)
    return value._reduce_in_call(len(carried) - 1)


class _Pickler(pickle.Pickler):
    carried: list[Carried] | None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Carried):
            return _carry(value, self.carried)
        return _tensors.reduce(value) or NotImplemented


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    carried: list[Carried] | None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Carried):
            return _carry(value, self.carried)
        # cloudpickle would copy what the main script defines, and a copy has globals of its own.
        if isinstance(value, type | FunctionType) and _is_in_main(value):
            return NotImplemented
        return _tensors.reduce(value) or super().reducer_override(value)


def _is_in_main(value: type | FunctionType) -> bool:
    found: object = sys.modules["__main__"]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _dump_with(
    kind: type[_Pickler | _CloudPickler], value: object, most: int, carried: list[Carried] | None
) -> list[Buffer]:
    segments: list[Buffer] = [b""]

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _SMALLEST_SEGMENT or len(segments) >= most:
            return True
        segments.append(raw)
        return False

    stream = io.BytesIO()
    pickler = kind(stream, protocol=5, buffer_callback=keep_in_band)
    pickler.carried = carried
    pickler.dump(value)
    segments[0] = stream.getvalue()
    return segments


def describe(error: BaseException) -> str:
    # A SyntaxError's own line comes after the indented source that it quotes.
    lines = traceback.format_exception_only(error)
    return next((line for line in lines if not line.startswith(" ")), lines[0]).strip()


def dumps(
    value: object,
    what: str,
    most_segments: int = _MAX_SEGMENTS,
    carried: list[Carried] | None = None,
) -> list[Buffer]:
    """The references in `value` are added to `carried`. Without that, they are refused."""
    try:
        return _dump_with(_Pickler, value, most_segments, carried)
    except Exception:
        if carried:
            carried.clear()
    try:
        return _dump_with(_CloudPickler, value, most_segments, carried)
    except Exception as error:
        raise SerializationError(
            f"cannot pickle {what} ({describe(error)}): send plain data in its place"
        ) from error


def unreadable(error: BaseException, what: str) -> NoReturn:
    """Raises what the user should see of an error in unpickling."""
    try:
        # An Error is such as that there is no GPU for a tensor, which no import would mend.
        if isinstance(error, Error) or not isinstance(error, Exception):
            raise error
        raise SerializationError(
            f"cannot unpickle {what} ({describe(error)}): every worker must be able to import the "
            "functions and classes in it, so define them at the top of a module, before init()"
        ) from error
    finally:
        del error  # Or this frame and the exception would keep each other alive.


def loads(segments: Sequence[Buffer], what: str) -> Any:
    try:
        return pickle.loads(segments[0], buffers=segments[1:])
    except Exception as error:
        unreadable(error, what)


class _RemoteTraceback(Exception):  # noqa: N818
    """The cause of a remote exception, whose text Python then prints above it."""


class _Bare:
    """Pickles an exception as its built-in base would, since its own constructor may differ."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> _tensors.Reduction:
        kind = type(self._error)
        _, args, *state = _builtin_base(kind).__reduce__(self._error)
        return _rebuild_bare, (kind, args, *state)


def _builtin_base(kind: type[BaseException]) -> Any:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _rebuild_bare(kind: type[BaseException], args: tuple[object, ...], state: object = None) -> Any:
    base = _builtin_base(kind)
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    base.__setstate__(error, state)
    return error


def _pickle_faithfully(error: BaseException) -> bytes | None:
    # SystemExit and its kin would end the caller, which is not what the callee meant.
    for candidate in (error, _Bare(error)) if isinstance(error, Exception) else ():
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


def dump_failure(error: BaseException, worker: str) -> list[Buffer]:
    return dumps((False, failure(error, worker)), "the exception")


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
