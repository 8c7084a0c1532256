"""The fixture in which the manual's commands run."""

import pytest

pytest.register_assert_rewrite("support.terminal")

from support.terminal import Terminal  # noqa: E402


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path) as made:
        yield made
