"""Where the two modules differ. Each case has a job of its own, since some end Paddle's."""

import importlib
import multiprocessing
import os
import resource
import sys
import time

import paddle
from reporting import report

rpc = importlib.import_module(sys.argv[1])


def start(number, rank, world_size=2):
    os.environ["PADDLE_WORKER_ENDPOINT"] = f"127.0.0.1:{9100 + 100 * rank + number}"
    rpc.init_rpc("ab"[rank], rank, world_size, f"127.0.0.1:{9000 + number}")


def after_shutdown(action):
    rpc.shutdown()
    return action()


CASES = {
    "remote exception": lambda: rpc.rpc_sync("b", int, args=("x",)),
    "timeout": lambda: rpc.rpc_sync("b", time.sleep, args=(30,), timeout=1),
    "call to a stranger": lambda: rpc.rpc_sync("nobody", int),
    "info of a stranger": lambda: rpc.get_worker_info("nobody"),
    "lambda": lambda: rpc.rpc_sync("b", lambda: 7),
    "tensor": lambda: rpc.rpc_sync("b", abs, args=(paddle.to_tensor([-1]),)).tolist(),
    "info as a result": lambda: rpc.rpc_sync("b", rpc.get_current_worker_info).name,
    "equal infos": lambda: rpc.get_worker_info("a") == rpc.get_worker_info("a"),
    "fractional timeout": lambda: rpc.rpc_sync("b", int, timeout=60.5),
    "info after shutdown": lambda: after_shutdown(rpc.get_current_worker_info).name,
    "init after shutdown": lambda: after_shutdown(lambda: start(99, 0, 1)),
}


def serve(number):
    start(number, 1)
    rpc.shutdown()


def attempt(number, case, pipe):
    start(number, 0)
    try:
        pipe.send(repr(CASES[case]()))
    except Exception as error:
        pipe.send(f"raises {type(error).__name__}")


def begin(number, case):
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    fork.Process(target=attempt, args=(number, case, theirs)).start()
    theirs.close()
    fork.Process(target=serve, args=(number,)).start()
    return ours


def outcome(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "dies"


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
pipes = {case: begin(number, case) for number, case in enumerate(CASES)}
report(0, {case: outcome(pipe) for case, pipe in pipes.items()})
for child in multiprocessing.active_children():
    child.kill()
