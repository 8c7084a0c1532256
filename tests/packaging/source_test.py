"""Each of these builds the whole library again."""

import os
import shutil

import pytest
from installed import C_GREETINGS, ROOT, assert_runs_the_python_example, new_venv, run, setting

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WORKSPACE = """
local_repository(name = "rankwire", path = "{root}")

load("@rankwire//tools/deps:repositories.bzl", "rankwire_dependencies")

rankwire_dependencies()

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


def test_pip_installs_from_a_git_url(tmp_path):
    venv = new_venv(tmp_path / "venv")
    commit_working_tree(tmp_path / "repository")
    run(venv / "bin/pip", "install", f"git+{(tmp_path / 'repository').as_uri()}", cwd=tmp_path)
    shutil.rmtree(tmp_path / "repository")
    assert_runs_the_python_example(venv, tmp_path)


def test_another_bazel_workspace_depends_on_the_library(tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    (workspace / "WORKSPACE").write_text(WORKSPACE.format(root=ROOT))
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
