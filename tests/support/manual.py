"""The code blocks of the README and the guides, for the tests that run them."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

# What `shown` has handed to a test, as (page, block).
taken = set()


def blocks(page):
    """All but those marked `text`, which are drawings."""
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", (ROOT / page).read_text("utf-8"), re.M | re.S)
    return [textwrap.dedent(body) for language, body in fenced if language != "text"]


def take(page, phrase):
    """Returns the one block of `page` that has this phrase. Call it as the test is imported."""
    matches = [block for block in blocks(page) if phrase in block]
    assert len(matches) == 1, f"{len(matches)} blocks of {page} have {phrase!r}"
    taken.add((page, matches[0]))
    return matches[0]


def shown(page, **phrases):
    """Gives a test, under each keyword, the one block of `page` that has that phrase."""
    found = [take(page, phrase) for phrase in phrases.values()]
    return pytest.mark.parametrize(list(phrases), [found], ids=[Path(page).stem])
