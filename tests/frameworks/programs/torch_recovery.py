"""Runs the checks that the arguments name, after the `rankwire` command. Reports each outcome."""

import os
import subprocess
import sys
import time

import recovery_jobs as jobs
from recovery_checks import checkpoints, errors, items, losses, properties, sizes
from reporting import outcome, report

MODULES = (checkpoints, errors, items, losses, properties, sizes)
CHECKS = {name: value for module in MODULES for name, value in vars(module).items()}

os.environ["RANKWIRE_SECRET"] = os.urandom(32).hex()
coordinator = subprocess.Popen([sys.argv[1], "coordinator", "--listen", jobs.ADDRESS])
try:
    outcomes = {}
    for name in sys.argv[2:]:
        began = time.monotonic()
        outcomes[name] = outcome(CHECKS[name])
        print(f"{name}, {time.monotonic() - began:.1f} s: {outcomes[name]}", flush=True)
    report(0, outcomes)
finally:
    coordinator.kill()
