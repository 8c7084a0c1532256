"""Fixtures that run the cases of device_cases.py."""

from pathlib import Path

import pytest
from device_cases import Machine
from support.command import binary


@pytest.fixture
def doubles(monkeypatch):
    """A machine whose NCCL and driver are the test doubles, even where there are real ones."""
    monkeypatch.setenv("LD_LIBRARY_PATH", binary("tests/doubles"))
    return Machine(Path(binary("")), devices=2)
