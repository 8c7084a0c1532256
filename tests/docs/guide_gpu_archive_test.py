"""The archive of the tests that need a GPU, on a machine that has none."""

import re
import shutil
from pathlib import Path

import pytest
from support.guide import shell, with_this_build
from support.installed import new_venv, run_as_user, setting
from support.manual import take

pytestmark = pytest.mark.slow

PACK, UNPACK_AND_RUN = take("docs/development.md", "--pack").split("# On that machine:\n")


@pytest.fixture(scope="module")
def carried(tmp_path_factory):
    """The folder that the archive was carried to, and what it printed there."""
    folder = tmp_path_factory.mktemp("archive")
    shell(with_this_build(PACK), folder)
    assert (folder / "gpu-tests.tar.gz").stat().st_size < 64 << 20
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHON": setting("RANKWIRE_TEST_PYTHON")}
    output = run_as_user("bash", "-ec", UNPACK_AND_RUN, cwd=folder, env=env)
    return folder / "rankwire-gpu-tests", output


def test_without_a_device_every_case_skips_and_says_why(carried):
    *cases, totals = carried[1].splitlines()
    assert all(re.match(r"SKIPPED \w+: no CUDA (driver|device): ", line) for line in cases)
    assert totals == "0 passed, 0 failed, 10 skipped"


def test_it_holds_all_that_the_cases_need_but_the_vendors_libraries(carried, tmp_path):
    unpacked, _ = carried
    assert not [*unpacked.rglob("libnccl*"), *unpacked.rglob("libcuda*")]
    for name in ("libcuda.so.1", "libnccl.so.2"):
        shutil.copy(Path(setting("RANKWIRE_TEST_BIN"), "tests/doubles", name), tmp_path)
    python = new_venv(tmp_path / "venv") / "bin/python"  # It has no cloudpickle, and no framework.
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHON": str(python)}
    output = run_as_user(unpacked / "run", cwd=tmp_path, env=env)
    assert "has no torch" in output
    assert output.endswith("8 passed, 0 failed, 2 skipped\n")
