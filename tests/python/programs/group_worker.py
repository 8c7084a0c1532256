"""A worker that runs each line of its input, and answers with the result's repr or the error."""

import sys
import traceback

import numpy as np

import rankwire
from rankwire import nccl


class Sample:
    """No notebook has this class."""

    def __init__(self, reward):
        self.reward = reward

    def doubled(self):
        return 2 * self.reward


scope = {"rankwire": rankwire, "nccl": nccl, "np": np}
for line in sys.stdin:
    try:
        try:
            code = compile(line, "line", "eval")
        except SyntaxError:
            code = compile(line, "line", "exec")
        print(repr(eval(code, scope)), flush=True)
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}{list(getattr(error, 'ranks', ()))}: {error}", flush=True)
