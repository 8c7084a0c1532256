import re
import shlex
import shutil
import subprocess

import pytest
from installed import (
    C_GREETINGS,
    ROOT,
    assert_loads_only_its_own,
    dev,
    run_as_user,
    setting,
    symbols,
)

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(hello C)
find_package(rankwire 0.1 REQUIRED)
add_executable(hello hello.c)
target_link_libraries(hello PRIVATE rankwire::rankwire)
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation over an older one, which has since been moved."""
    folder = tmp_path_factory.mktemp("prefix")
    (folder / "first/lib").mkdir(parents=True)
    (folder / "first/lib/librankwire.so").symlink_to("librankwire.so.old")
    dev("install", folder / "first")
    return (folder / "first").rename(folder / "moved")


def assert_greets(prefix, program):
    output = run_as_user(prefix / "bin/rankwire", "run", "-n", 2, "--", program, cwd=program.parent)
    assert sorted(output.splitlines()) == C_GREETINGS


@needs("pkg-config")
def test_a_program_builds_with_pkg_config(prefix, tmp_path):
    shutil.copy(ROOT / "examples/hello.c", tmp_path)
    env = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = run_as_user("pkg-config", "--cflags", "--libs", "rankwire", cwd=tmp_path, env=env)
    strict = ["-std=c17", "-Wall", "-Wextra", "-Werror"]
    run_as_user("cc", *strict, "hello.c", *shlex.split(flags), "-o", "hello", cwd=tmp_path)
    assert_greets(prefix, tmp_path / "hello")


@needs("cmake")
def test_a_program_builds_with_cmake(prefix, tmp_path):
    shutil.copy(ROOT / "examples/hello.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    run_as_user("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run_as_user("cmake", "--build", "build", cwd=tmp_path)
    assert_greets(prefix, tmp_path / "build/hello")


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


def test_a_prefix_that_cannot_be_made_is_refused_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    command = [setting("RANKWIRE_TEST_PYTHON"), ROOT / "dev", "install", tmp_path / "file/prefix"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"cannot install in {tmp_path}/file/prefix: Not a directory" in done.stderr
