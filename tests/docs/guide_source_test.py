"""Installing from the sources. Each of these needs PyPI, or builds the whole library again."""

import os
import shutil

import pytest
from support.bazel_modules import offline_flags
from support.guide import shell, with_this_build
from support.installed import (
    C_GREETINGS,
    PYTHON_GREETINGS,
    ROOT,
    assert_runs_the_python_example,
    new_venv,
    run,
)
from support.manual import shown

from tools.dev import pins
from tools.dev.bazel import Bazel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

STUBS = """
# So that Bazel itself downloads nothing.
[
    local_repository(name = name, path = "{root}/tools/stubs/" + name)
    for name in ("bazel_skylib", "rules_cc", "rules_python")
]
"""

BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(name = "hello", srcs = ["hello.c"], deps = ["@rankwire//:rankwire"])
"""

# The checkout and the toolchain may be under /tmp, which Bazel's sandbox would hide.
SHOW_TMP = "--sandbox_add_mount_pair=/tmp"


def commit_working_tree(repository):
    """A clone of the checkout would miss what is not committed yet."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Snapshot"]):
        run("git", *command, cwd=repository)


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """An empty one, which is activated."""
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    return new_venv(tmp_path / "venv")


@shown("README.md", commands="pip install .")
def test_pip_installs_from_the_checkout(commands, venv):
    assert sorted(shell(commands, ROOT).splitlines()[-4:]) == PYTHON_GREETINGS


@shown("docs/install.md", commands="./dev wheel")
def test_pip_installs_a_wheel_and_its_dependency(commands, venv, tmp_path):
    # Not into the checkout's own dist, which may hold other wheels.
    shell(with_this_build(commands.replace("./dev wheel", "./dev wheel --out dist")), tmp_path)
    assert_runs_the_python_example(venv, tmp_path)


@shown("docs/install.md", command="git+file")
def test_pip_installs_from_a_git_url(command, venv, tmp_path):
    commit_working_tree(tmp_path / "repository")
    shell(command.replace("/path/to/rankwire", str(tmp_path / "repository")), tmp_path)
    shutil.rmtree(tmp_path / "repository")
    assert_runs_the_python_example(venv, tmp_path)


def assert_builds_a_consumer(bazel, flags, folder):
    """`folder`/workspace already says where Rankwire is."""
    workspace = folder / "workspace"
    (workspace / "BUILD").write_text(BUILD)
    shutil.copy(ROOT / "examples/hello.c", workspace)
    command = [*bazel.command, "--batch", "build", "--experimental_repository_disable_download"]
    # A consumer must need neither of these.
    env = {**bazel.env, "RANKWIRE_PYTHON_HEADERS": "", "RANKWIRE_SYSROOT": ""}
    run(*command, *flags, "//:hello", "@rankwire//cli:rankwire", cwd=workspace, env=env)
    built = workspace / "bazel-bin"
    (launcher,) = built.glob("external/rankwire*/cli/rankwire")
    output = run(launcher, "run", "-n", 2, "--", built / "hello")
    assert sorted(output.splitlines()) == C_GREETINGS


def declare(rules, file):
    file.parent.mkdir()
    file.write_text(rules.replace("/path/to/rankwire", str(ROOT)))


@shown("docs/install.md", rules="local_repository")
def test_another_bazel_workspace_depends_on_the_library(rules, tmp_path):
    declare(rules + STUBS.format(root=ROOT), tmp_path / "workspace/WORKSPACE")
    flags = ["--noenable_bzlmod", SHOW_TMP]
    assert_builds_a_consumer(Bazel(str(tmp_path / "output")), flags, tmp_path)


@shown("docs/install.md", rules="bazel_dep")
def test_a_module_depends_on_the_library_under_bazel_7(rules, tmp_path):
    declare(rules, tmp_path / "workspace/MODULE.bazel")
    bazel = Bazel(str(tmp_path / "output"))
    flags = offline_flags(bazel.command[0], tmp_path / "modules", native_cc=True)
    assert_builds_a_consumer(bazel, [*flags, "--noenable_workspace", SHOW_TMP], tmp_path)


@shown("docs/install.md", rules="bazel_dep")
def test_a_module_depends_on_the_library_under_current_bazel(rules, tmp_path):
    declare(rules, tmp_path / "workspace/MODULE.bazel")
    bazel = Bazel(str(tmp_path / "output"), pins.CURRENT_BAZEL)
    flags = offline_flags(bazel.command[0], tmp_path / "modules", native_cc=False)
    assert_builds_a_consumer(bazel, [*flags, SHOW_TMP], tmp_path)
