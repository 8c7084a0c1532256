"""A job for the clients in this folder to call. It serves until rank 0's input ends."""

import sys

import rankwire


@rankwire.function
def greet(name: str) -> str:
    if not name.isalpha():
        raise ValueError(f"{name} is no name")
    return f"{rankwire.me().name} greets {name}"


rankwire.init()
if rankwire.me().rank == 0:
    print("serving", flush=True)
    sys.stdin.read()
rankwire.shutdown()
