"""As rehearsal_test.py, for the cases that cannot run under the sanitizers."""

import pytest
from device_cases import IN_PYTHON


@pytest.mark.parametrize("case", IN_PYTHON)
def test_against_the_doubles(case, doubles):
    case(doubles)
