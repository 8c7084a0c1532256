"""No code block of the manual goes untested."""

import importlib
from pathlib import Path

import pytest
from support import manual


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_block_is_run_by_a_test_in_this_folder(page):
    for file in Path(__file__).parent.glob("*_test.py"):
        importlib.import_module(file.stem)
    assert [block for block in manual.blocks(page) if (page, block) not in manual.taken] == []
