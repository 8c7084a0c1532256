"""The cache of pytest's results, in a small checkout of its own."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from support.command import wait_until
from support.installed import ROOT, run

from tools.dev.cache import Cache

FILES = {
    "tests/a/reads_test.py": """
from pathlib import Path
def test_page():
    assert Path("page.md").read_text() != "wrong"
def test_beside_it():
    pass
""",
    "tests/b/runs_test.py": """
import os, subprocess
def test_program():
    subprocess.run(["sh", os.environ["RANKWIRE_TEST_BIN"] + "/program"], check=True)
""",
    "tests/c/edits_test.py": """
from pathlib import Path
def test_edit():
    Path("edited.md").write_text("the same each time")
""",
    "tests/d/conftest.py": """
import pytest
from pathlib import Path
@pytest.fixture(scope="session")
def page():
    return Path("shared.md").read_text()
@pytest.fixture(scope="session")
def chosen(request):
    return request.getfixturevalue("page")
""",
    "tests/d/1_test.py": "def test_first(chosen): pass",
    "tests/d/2_test.py": "def test_second(chosen): pass",
    "tests/d/3_test.py": "def test_by_name(request): request.getfixturevalue('page')",
    "tests/e/whole_test.py": """
import subprocess, pytest
from pathlib import Path
@pytest.fixture(scope="session")
def checkout():
    subprocess.run(["true"], cwd=Path.cwd(), check=True)
def test_whole(checkout):
    pass
""",
    "tests/b/programs/helper.py": "",
    "shared.md": "",
    "page.md": "",
    "edited.md": "",
    "unread.md": "",
    "library.c": "",
    "../bin/program": "",
    "../bin/other": "",
    "../bin/cli/rankwire": "",
    ".gitignore": "__pycache__\n.pytest_cache\n",
}
ALL = {"page", "beside_it", "program", "first", "second", "by_name"}


@pytest.fixture
def rerun(tmp_path):
    """Changes these files, and returns the tests that pytest then runs."""
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "tools/dev", checkout / "tools/dev")
    plugin = "tests/support/result_cache.py"
    for name, text in {**FILES, plugin: (ROOT / plugin).read_text()}.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    run("git", "init", checkout)
    env = {
        **os.environ,
        "RANKWIRE_TEST_BIN": str(tmp_path / "bin"),
        "RANKWIRE_DEV_CACHE": str(tmp_path / "cache"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def change_and_run(*names, text="\n", flags=()):
        for name in names:
            (checkout / name).write_text(text if name == "page.md" else FILES[name] + text)
        command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.support.result_cache", *flags]
        output = subprocess.run(
            command, cwd=checkout, env=env, capture_output=True, text=True, check=False
        ).stdout
        ran = set(re.findall(r"::test_(\w+) (?:PASSED|FAILED)", output))
        assert "edit" in ran, "a file that changed during the run was cached\n" + output
        assert "whole" in ran, "a file that uses the whole checkout was cached\n" + output
        return ran - {"edit", "whole"}

    assert change_and_run() == ALL
    return change_and_run


def test_a_file_runs_again_only_if_something_that_it_uses_has_changed(rerun):
    assert rerun("unread.md", "library.c", "../bin/other") == set()
    assert rerun("page.md") == {"page", "beside_it"}
    assert rerun("shared.md") == {"first", "second", "by_name"}
    assert rerun("../bin/program") == {"program"}
    assert rerun("tests/b/programs/helper.py") == {"program"}
    assert rerun("../bin/cli/rankwire") == ALL
    assert rerun(flags=["--rerun-all"]) == ALL


def test_a_file_that_is_removed_during_a_check_is_not_taken_as_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWIRE_DEV_CACHE", str(tmp_path / "cache"))
    read = tmp_path / "inputs/read"
    read.parent.mkdir()
    read.touch()
    cache = Cache("test")
    # A file's times come from a clock that is coarser than Python's.
    now = time.time()
    wait_until(lambda: tmp_path.touch() or tmp_path.stat().st_ctime > now)
    read.unlink()
    cache.save("check", [], {"passed"}, {str(read)})
    assert cache.load("check", []) == (set(), set())


def test_nothing_is_kept_of_a_file_with_a_failure(rerun):
    assert rerun("page.md", text="wrong") == {"page", "beside_it"}
    assert rerun() == {"page", "beside_it"}
