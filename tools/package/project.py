"""What the project says of itself, in pyproject.toml and in the package."""

from __future__ import annotations

import json
import re
from typing import Any

from tools.dev import process, toolchain
from tools.dev.process import ROOT, DevError

_TO_JSON = "import json, tomllib; print(json.dumps(tomllib.load(open('pyproject.toml', 'rb'))))"


def table() -> dict[str, Any]:
    # ./dev also runs on Python 3.10, which has no tomllib.
    text = process.output([toolchain.python() / "bin/python", "-I", "-c", _TO_JSON])
    return dict(json.loads(text)["project"])


def version() -> str:
    source = ROOT / "python/rankwire/__init__.py"
    match = re.search(r'^__version__ = "(.+)"$', source.read_text(encoding="utf-8"), re.MULTILINE)
    if match is None:
        raise DevError(f"{source} sets no __version__")
    return match[1]


def metadata(licence_files: list[str]) -> str:
    """Returns a wheel's METADATA, which is also a source archive's PKG-INFO."""
    project = table()
    fields = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {version()}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        *(f"License-File: {name}" for name in licence_files),
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in project["dependencies"]),
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", (ROOT / project["readme"]).read_text(encoding="utf-8")])
