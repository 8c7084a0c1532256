"""The archive of the tests that need a GPU, on a machine that has none."""

import re
import shutil
from pathlib import Path

import pytest
from installed import dev, new_venv, run, run_as_user, setting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    dev("test", "--gpu", "--pack", folder / "tests.tar.gz")
    assert (folder / "tests.tar.gz").stat().st_size < 64 << 20
    run("tar", "xf", "tests.tar.gz", cwd=folder)
    return folder / "rankwire-gpu-tests"


def test_without_a_device_every_case_skips_and_says_why(unpacked, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHON": setting("RANKWIRE_TEST_PYTHON")}
    *cases, totals = run_as_user(unpacked / "run", cwd=tmp_path, env=env).splitlines()
    assert all(re.match(r"SKIPPED \w+: no CUDA (driver|device): ", line) for line in cases)
    assert totals == "0 passed, 0 failed, 10 skipped"


def test_it_holds_all_that_the_cases_need_but_the_vendors_libraries(unpacked, tmp_path):
    assert not [*unpacked.rglob("libnccl*"), *unpacked.rglob("libcuda*")]
    for name in ("libcuda.so.1", "libnccl.so.2"):
        shutil.copy(Path(setting("RANKWIRE_TEST_BIN"), "tests/doubles", name), tmp_path)
    python = new_venv(tmp_path / "venv") / "bin/python"  # It has no cloudpickle, and no framework.
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHON": str(python)}
    output = run_as_user(unpacked / "run", cwd=tmp_path, env=env)
    assert "has no torch" in output
    assert output.endswith("8 passed, 0 failed, 2 skipped\n")
