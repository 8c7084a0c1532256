from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", ["hello.c", "hello.py"])
def test_the_readme_shows_the_example_that_the_tests_run(example):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert (ROOT / "examples" / example).read_text(encoding="utf-8") in readme
