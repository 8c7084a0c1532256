"""What the programs share. Each runs the function that its first argument names."""

import os
import signal
import sys
import time
import unittest

import rankwire

WAIT_LIMIT = 50
RANK = int(os.environ["RANKWIRE_RANK"])

# Importing pytest would double the time that a worker takes to start.
raises = unittest.TestCase().assertRaisesRegex


def wait_until(condition):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def echo(value):
    return value


def await_key(key):
    """A handler that says when it has begun, and runs until the test sets `key`."""
    rankwire.store().set(f"{key} begun", "")
    return rankwire.store().get(key)


def await_cancellation(key):
    rankwire.store().set(f"{key} begun", "")
    wait_until(rankwire.current_call().cancelled)
    rankwire.store().set(f"{key} cancelled", "")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main():
    getattr(sys.modules["__main__"], sys.argv[1])(*sys.argv[2:])
    print("scenario complete")
