"""Rank 0 runs pytest on the module that is named, while the other ranks serve its functions."""

import importlib
import sys
from pathlib import Path

import pytest

import rankwire

POOL = 2

name = sys.argv[1]
rankwire.init(threads=POOL)
status = 0
if rankwire.me().rank == 0:
    options = ["--noconftest", "-p", "no:cacheprovider", "--timeout=50", "--tb=short", "-vv"]
    status = pytest.main([*options, str(Path(__file__).with_name(f"{name}.py"))])
else:
    importlib.import_module(name)
rankwire.shutdown(timeout=None if status == 0 else 1)
sys.exit(status)
