"""Stands in for the modules that Bazel would fetch from its registry, so it needs no network."""

import re
import shutil
import zipfile

from support.installed import ROOT

_HOST_PLATFORM = """
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
"""


def _write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def offline_flags(bazel, folder, *, native_cc):
    """Returns flags that replace each module that the program `bazel` itself depends on.

    `platforms` is the copy inside that program. `rules_cc` forwards to Bazel's own C rules if it
    has them, and is otherwise a test double. The rest are empty.
    """
    with zipfile.ZipFile(bazel) as archive:
        own = archive.read("embedded_tools/MODULE.bazel").decode()
        packages = ("platforms/cpu/", "platforms/host/", "platforms/os/")
        archive.extractall(
            folder, [name for name in archive.namelist() if name.startswith(packages)]
        )
    if native_cc:
        shutil.copytree(ROOT / "tools/stubs/rules_cc", folder / "rules_cc")
    else:
        _write(folder / "rules_cc/cc/defs.bzl", (ROOT / "tests/doubles/rules_cc.bzl").read_text())
        _write(folder / "rules_cc/cc/BUILD.bazel", "")
    # One with no repository name is only a lowest version, for whoever else needs it.
    modules = re.findall(r'^bazel_dep\(name = "(.+?)"(?!.*repo_name = None)', own, re.MULTILINE)
    for name in modules:
        rest = _HOST_PLATFORM if name == "platforms" else ""
        _write(folder / name / "MODULE.bazel", f'module(name = "{name}")\n{rest}')
        _write(folder / name / "BUILD.bazel", "")
    (folder / "registry").mkdir()
    overrides = [f"--override_module={name}={folder / name}" for name in modules]
    return [f"--registry={(folder / 'registry').as_uri()}", *overrides]
