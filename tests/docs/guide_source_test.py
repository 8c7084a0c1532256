"""Installing from the sources. Each of these needs PyPI, or builds the whole library again."""

import os
import shutil

import pytest
from support.guide import shell, with_this_build
from support.installed import (
    C_GREETINGS,
    PYTHON_GREETINGS,
    ROOT,
    assert_runs_the_python_example,
    new_venv,
    run,
    setting,
)
from support.manual import shown

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

STUBS = """
# So that Bazel itself downloads nothing.
[
    local_repository(name = name, path = "{root}/tools/stubs/" + name)
    for name in ("bazel_skylib", "rules_cc", "rules_python")
]
"""

BUILD = 'cc_binary(name = "hello", srcs = ["hello.c"], deps = ["@rankwire//:rankwire"])\n'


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


@shown("docs/install.md", rules="local_repository")
def test_another_bazel_workspace_depends_on_the_library(rules, tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    rules = rules.replace("/path/to/rankwire", str(ROOT))
    (workspace / "WORKSPACE").write_text(rules + STUBS.format(root=ROOT))
    (workspace / "BUILD").write_text(BUILD)
    shutil.copy(ROOT / "examples/hello.c", workspace)
    bazel = [setting("RANKWIRE_TEST_PYTHON"), ROOT / "dev", "bazel", "--batch"]
    flags = ["--noenable_bzlmod", "--experimental_repository_disable_download"]
    flags += ["--noincompatible_sandbox_hermetic_tmp"]  # The checkout may be under /tmp.
    targets = ["//:hello", "@rankwire//cli:rankwire"]
    run(*bazel, f"--output_base={tmp_path / 'output'}", "build", *flags, *targets, cwd=workspace)
    assert "rankwire_python" not in os.listdir(tmp_path / "output/external")
    built = workspace / "bazel-bin"
    output = run(built / "external/rankwire/cli/rankwire", "run", "-n", 2, "--", built / "hello")
    assert sorted(output.splitlines()) == C_GREETINGS
