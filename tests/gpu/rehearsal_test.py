"""The cases against the test doubles. It shows that their own code works, and nothing of a GPU."""

import pytest
from device_cases import IN_C


@pytest.mark.parametrize("case", IN_C)
def test_against_the_doubles(case, doubles):
    case(doubles)
