"""Forks jobs from a process that has imported PyTorch, since that takes seconds."""

import itertools
import multiprocessing
import os
import resource
import warnings

import torch

_FORK = multiprocessing.get_context("fork")
_ports = itertools.count(7000)

torch.set_num_threads(1)
warnings.simplefilter("ignore", FutureWarning)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def outcome(action):
    """Returns the result as it prints, or the most exact built-in type that catches the error."""
    try:
        return repr(action())
    except Exception as error:
        return "raises " + next(
            kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"
        )


def message(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _work(function, rank, port, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    pipe.send(function(rank))


def _receive(pipe):
    try:
        return pipe.recv() if pipe.poll(60) else "hangs"
    except EOFError:
        return "dies"


def run_job(function, workers):
    """Returns `function(rank)` of each worker."""
    port, started = next(_ports), []
    for rank in range(workers):
        ours, theirs = _FORK.Pipe()
        process = _FORK.Process(target=_work, args=(function, rank, port, theirs))
        process.start()
        theirs.close()
        started.append((process, ours))
    results = [_receive(pipe) for _, pipe in started]
    for process, _ in started:
        process.kill()
        process.join()
    return results
