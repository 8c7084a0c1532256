"""`./dev test --gpu`: the cases on this machine's GPUs."""

import os
from pathlib import Path
from unittest import SkipTest

import pytest
from device_cases import IN_C, IN_PYTHON, WITH_FRAMEWORKS, Machine, count_devices
from support.command import binary

from tools.dev import frameworks


@pytest.fixture(scope="module")
def devices():
    try:
        return count_devices()
    except SkipTest as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("case", IN_C + IN_PYTHON)
def test_on_a_gpu(case, devices):
    case(Machine(Path(binary("")), devices, [Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "lib")]))


@pytest.mark.timeout(1200)  # The first installs the frameworks.
@pytest.mark.parametrize("case", WITH_FRAMEWORKS)
def test_on_a_gpu_with_a_framework(case, devices):
    python = frameworks.python(os.environ["RANKWIRE_TEST_PYTHON"])
    case(Machine(Path(binary("")), devices, python=str(python)))
