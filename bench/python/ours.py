"""Rankwire as a contender, apart from the others so that it can be run without PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rankwire
from bench.processes import TIMEOUT
from bench.python.jobs import Place


@contextmanager
def join_rankwire(place: Place, **settings: Any) -> Iterator[Any]:
    rankwire.init(None, place.rank, place.size, master=place.address, timeout=TIMEOUT, **settings)
    yield rankwire
    rankwire.shutdown()
