"""Remembers that a check passed, for as long as the files that it read stay the same."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from tools.dev import toolchain
from tools.dev.process import ROOT


def _hash(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


@functools.cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if os.path.isfile(file) else ""


def _changed_at(path: Path) -> float:
    """For a file that is absent, the last change of the folder that it would be in."""
    try:
        return path.stat().st_ctime
    except OSError:
        return _changed_at(path.parent)


class Cache:
    """The records of one kind of check in this checkout. Make it before the checks start."""

    def __init__(self, kind: str) -> None:
        self._folder = toolchain.cache_folder() / "results" / _hash(str(ROOT), kind)[:12]
        self._start = time.time()

    def _path(self, name: str) -> Path:
        return self._folder / f"{_hash(name)[:24]}.json"

    def load(self, name: str, key: Iterable[str]) -> tuple[set[str], set[str]]:
        """Returns what passed and the files that it read. Both are empty if any input changed."""
        try:
            saved_key, passed, digests = json.loads(self._path(name).read_bytes())
        except (OSError, ValueError):
            return set(), set()
        valid = saved_key == _hash(*key) and all(_digest(file) == digests[file] for file in digests)
        return (set(passed), set(digests)) if valid else (set(), set())

    def save(self, name: str, key: Iterable[str], passed: set[str], files: set[str]) -> None:
        """`key` holds the inputs that are not files."""
        digests = {file: _digest(file) for file in files}
        # The check may have read either version of a file that was edited or removed while it ran.
        if all(_changed_at(Path(file)) < self._start for file in files):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(name).write_text(json.dumps([_hash(*key), sorted(passed), digests]))

    def forget(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
