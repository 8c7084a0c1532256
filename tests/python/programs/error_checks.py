"""Remote exceptions, and the errors for bad arguments."""

import asyncio
import errno
import math
import os
import sys
import threading
import traceback
import types

import pytest
from scenario import echo

import rankwire
from rankwire import SerializationError, rpc_async, rpc_sync


class ShapeError(ValueError):
    def __init__(self, expected, *, found):
        super().__init__(f"expected {expected}, found {found}")
        self.found = found


class PrefixedError(Exception):
    def __init__(self, step):
        super().__init__(f"step {step}")


class DiskError(OSError):
    def __init__(self, disk):
        super().__init__(errno.ENOSPC, f"{disk} is full")


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


def throw(kind, *args, **kwargs):
    raise kind(*args, **kwargs)


async def throw_later(kind):
    await asyncio.sleep(0)
    raise kind("later")


def throw_a_lock():
    raise ValueError("holds a lock", threading.Lock())


def private_module(source):
    """A module that no other worker can import."""
    name = f"only_in_{os.getpid()}"
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def throw_a_private_class():
    raise private_module("class Private(Exception): pass").Private("hidden")


def return_a_private_class():
    return private_module("class Private: pass").Private()


async def stop_from_a_coroutine():
    rankwire.shutdown()


@pytest.fixture(autouse=True)
def the_worker_lives_on():
    yield
    assert rpc_sync(1, echo, ("alive",)) == "alive"


@pytest.fixture(params=["sync", "async"])
def call(request):
    return rpc_sync if request.param == "sync" else lambda *args: rpc_async(*args).wait()


def test_an_exception_keeps_its_type_and_remote_traceback(call):
    with pytest.raises(KeyError) as caught:
        call(1, throw, (KeyError, "gone"))
    assert caught.value.args == ("gone",)
    printed = "".join(traceback.format_exception(caught.value))
    assert 'on worker "worker1"' in printed
    assert "raise kind(*args, **kwargs)" in printed


def test_a_nested_failure_shows_every_worker():
    with pytest.raises(ZeroDivisionError) as caught:
        rpc_sync(1, rpc_sync, (2, divmod, (1, 0)))
    assert "worker1" in str(caught.value.__cause__)
    assert "worker2" in str(caught.value.__cause__)


def test_an_exception_keeps_its_attributes_whatever_its_constructor():
    with pytest.raises(ShapeError, match=r"^expected 2, found 3$") as shape:
        rpc_sync(1, throw, (ShapeError, 2), {"found": 3})
    assert shape.value.found == 3
    with pytest.raises(PrefixedError, match=r"^step 4$"):
        rpc_sync(1, throw, (PrefixedError, 4))
    with pytest.raises(FileNotFoundError) as missing:
        rpc_sync(1, open, ("/no/such/file",))
    assert (missing.value.errno, missing.value.filename) == (errno.ENOENT, "/no/such/file")
    with pytest.raises(DiskError, match="] scratch is full") as full:
        rpc_sync(1, throw, (DiskError, "scratch"))
    assert full.value.errno == errno.ENOSPC
    with pytest.raises(UnprintableError):
        rpc_sync(1, throw, (UnprintableError,))
    with pytest.raises(SyntaxError):
        rpc_sync(1, compile, ("1 +", "source", "eval"))


def test_rankwires_own_errors_cross_a_call():
    with pytest.raises(rankwire.Timeout) as caught:
        rpc_sync(1, rankwire.barrier, (0.05,))
    assert (caught.value.code, caught.value.ranks) == ("DEADLINE_EXCEEDED", (0, 2))


def test_a_coroutine_raises_as_a_function_does():
    with pytest.raises(LookupError, match="later"):
        rpc_sync(1, throw_later, (LookupError,))


@pytest.mark.parametrize(
    ("function", "args", "text"),
    [
        (throw_a_lock, (), "ValueError.*holds a lock"),
        (throw_a_private_class, (), "Private: hidden"),
        (sys.exit, (3,), "SystemExit: 3"),
        (throw, (KeyboardInterrupt,), "KeyboardInterrupt"),
        (throw_later, (SystemExit,), "SystemExit: later"),
    ],
)
def test_an_exception_that_cannot_be_raised_here_has_a_stand_in(call, function, args, text):
    with pytest.raises(rankwire.RemoteError, match=text) as caught:
        call(1, function, args)
    assert "Traceback" in str(caught.value.__cause__)


def test_what_cannot_be_pickled_is_named(call):
    with pytest.raises(SerializationError, match=r"cannot pickle .*arguments.*lock"):
        call(1, echo, (threading.Lock(),))
    with pytest.raises(SerializationError, match=r"cannot pickle the result.*lock"):
        call(1, threading.Lock)


def test_what_the_other_end_cannot_import_is_named(call):
    with pytest.raises(SerializationError, match=r"unpickle the function.*only_in_.*import"):
        call(1, private_module("def hidden(): pass").hidden)
    with pytest.raises(SerializationError, match=r"unpickle the result.*only_in_"):
        call(1, return_a_private_class)


@pytest.mark.parametrize(
    ("args", "kind", "text"),
    [
        (("nobody", int), rankwire.Error, "nobody"),
        ((3, int), rankwire.Error, "rank 3"),
        ((-1, int), rankwire.Error, "rank"),
        ((None, int), TypeError, "its name, its rank"),
        ((1.0, int), TypeError, "its name, its rank"),
        ((1, 42), TypeError, "must be a function"),
        ((1, "unregistered"), rankwire.Error, "unregistered"),
        ((1, int, 5), TypeError, r"not int: write args=\(value,\)"),
        ((1, int, "12"), TypeError, "not str: write args="),
        ((1, int, memoryview(b"12")), TypeError, "not memoryview: write args="),
        ((1, int, {"base": 2}), TypeError, "not dict: write args="),
        ((1, pow, (2,), 3), TypeError, "kwargs must be a dict"),
        ((1, int, (), {}, "3"), TypeError, "the timeout is '3'"),
        ((1, int, (), {}, -1), ValueError, "timeout"),
        ((1, int, (), {}, math.nan), ValueError, "timeout"),
    ],
)
def test_a_wrong_argument_is_named(call, args, kind, text):
    with pytest.raises(kind, match=text):
        call(*args)


def test_other_operations_name_a_wrong_argument_too():
    with pytest.raises(TypeError, match="write args="):
        rankwire.remote(1, len, "abc")
    with pytest.raises(TypeError, match="which is bytes"):
        rpc_sync(1, "reverse", ("text",), raw=True)
    for call in (rpc_sync, rankwire.rpc_async):
        with pytest.raises(TypeError, match="raw=True takes the name"):
            call(1, len, (b"abc",), raw=True)
    with pytest.raises(TypeError, match="give its rank"):
        rankwire.broadcast(1, "worker0")
    with pytest.raises(TypeError, match="list of values"):
        rankwire.store().multi_set(["a", "b"], "xy")


def test_a_wrong_registration_is_refused():
    for name in ["", "a\nb", "x" * 256, "rankwire.python", 3]:
        with pytest.raises(ValueError, match="cannot serve"):
            rankwire.function(name=name)(echo)
    with pytest.raises(TypeError, match="name="):
        rankwire.function("name")
    for callback in (None, asyncio.sleep):
        with pytest.raises(TypeError, match="takes a plain function"):
            rankwire.watch(callback)


@pytest.mark.parametrize("function", [rankwire.shutdown, rankwire.leave, stop_from_a_coroutine])
def test_a_handler_cannot_stop_its_worker(function):
    with pytest.raises(rankwire.Error, match="handler"):
        rpc_sync(1, function)
