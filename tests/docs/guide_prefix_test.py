"""The C guide's program, and the installed prefix that builds it."""

import re
import shutil
import subprocess

import pytest
from support.guide import shell, with_this_build
from support.installed import (
    C_GREETINGS,
    ROOT,
    assert_loads_only_its_own,
    assert_suits_the_oldest_glibc,
    run_as_user,
    setting,
    symbols,
)
from support.manual import shown, take

INSTALL = take("docs/install.md", "./dev install")
HELLO = take("docs/c-api.md", "int main")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation over an older one, which has since been moved."""
    folder = tmp_path_factory.mktemp("prefix")
    first, moved = folder / "first", folder / "moved"
    (first / ".local/lib").mkdir(parents=True)
    (first / ".local/lib/librankwire.so").symlink_to("librankwire.so.old")
    shell(with_this_build(INSTALL), first, {"HOME": str(first)})
    return first.rename(moved) / ".local"


def test_the_guide_shows_the_example():
    assert (ROOT / "examples/hello.c").read_text() == HELLO


@needs("pkg-config")
@shown("docs/install.md", commands="pkg-config")
def test_a_program_builds_with_pkg_config(commands, prefix, tmp_path):
    (tmp_path / "hello.c").write_text(HELLO)
    strict = 'cc() { command cc -std=c17 -Wall -Wextra -Werror "$@"; }\n'
    env = {"HOME": str(prefix.parent)}
    output = run_as_user("bash", "-ec", strict + commands, cwd=tmp_path, env=env)
    assert sorted(output.splitlines()) == C_GREETINGS


@needs("cmake")
@shown("docs/install.md", project="find_package")
def test_a_program_builds_with_cmake(project, prefix, tmp_path):
    (tmp_path / "hello.c").write_text(HELLO)
    (tmp_path / "CMakeLists.txt").write_text(project)
    run_as_user("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run_as_user("cmake", "--build", "build", cwd=tmp_path)
    output = run_as_user(prefix / "bin/rankwire", "run", "-n", 2, "--", "build/hello", cwd=tmp_path)
    assert sorted(output.splitlines()) == C_GREETINGS


def test_the_library_exports_exactly_what_the_headers_declare(prefix):
    headers = "".join(file.read_text() for file in prefix.glob("include/rankwire/*.h"))
    declared = set(re.findall(r"^RW_API[^(;]*\b(rw_\w+)\(", headers, re.MULTILINE))
    assert {"rw_agent_create", "rw_ring_share_ids", "rw_comm_create", "rw_cuda_upload"} <= declared
    exported = symbols("--defined-only", prefix / "lib/librankwire.so")
    assert {name for name, _ in exported} == declared


def test_the_command_and_the_library_load_only_their_own_libraries(prefix, tmp_path):
    env = {"LD_PRELOAD": str(prefix / "lib/librankwire.so")}
    assert_loads_only_its_own(run_as_user("cat", "/proc/self/maps", cwd=tmp_path, env=env), prefix)
    command = ["run", "-n", 1, "--", "sh", "-c", "cat /proc/$PPID/maps > maps"]
    run_as_user(prefix / "bin/rankwire", *command, cwd=tmp_path)
    assert_loads_only_its_own((tmp_path / "maps").read_text(), prefix)


def test_the_prefix_needs_no_newer_glibc_than_the_wheel(prefix):
    programs = [prefix / "bin/rankwire", prefix / "lib/librankwire.so"]
    assert_suits_the_oldest_glibc(*programs, *prefix.glob("lib/rankwire/*"))


def test_a_prefix_that_cannot_be_made_is_refused_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    command = [setting("RANKWIRE_TEST_PYTHON"), ROOT / "dev", "install", tmp_path / "file/prefix"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"cannot install in {tmp_path}/file/prefix: Not a directory" in done.stderr
