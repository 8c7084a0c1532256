"""A pytest plugin that skips a test which has passed, if nothing that its file uses has changed.

A test file always depends on the files that `_always_counts` selects. It also depends on each
path of the checkout or the build that its tests open, ask `binary` for, or give to a process in
an argument or a variable. A folder counts with all that it holds. What a session's fixture uses
counts for each file that uses the fixture.
"""

import contextlib
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tools.dev import process
from tools.dev.cache import Cache
from tools.dev.process import ROOT
from tools.dev.results import CACHED

BIN = Path(os.environ["RANKWIRE_TEST_BIN"])
TESTS = ROOT / "tests"
_PATH = re.compile(rf"(?:{re.escape(str(BIN))}|{re.escape(str(ROOT))})(?![\w.-])[\w./+-]*")
_BY_PRODUCTS = re.compile(r"/(__pycache__|\.pytest_cache|_objs)/|\.runfiles")


def _always_counts(sources, test):
    """Leaves out what only some tests use. C sources count through the programs built from them."""
    near = (f"{TESTS}/support/", f"{test.parent}/")
    above = set(map(str, test.parents))
    return [
        file
        for file in sources
        if not file.endswith((".c", ".h", ".md", ".svg"))
        and (
            not file.startswith((f"{TESTS}/", f"{ROOT}/python/"))
            or file.startswith(near)
            or os.path.dirname(file) in above
        )
    ]


class ResultCache:
    def __init__(self, rerun):
        self._rerun = rerun
        self._cache = Cache(f"pytest {BIN}")
        self._sources = [f"{ROOT}/{name}" for name in process.checkout_files()]
        self._inherited = dict(os.environ)
        # A user is a test file, the name of a session's fixture, or a folder. What is used on
        # behalf of a folder counts for every test file below it.
        self._user = ROOT
        self._used = defaultdict(set, {ROOT: {BIN / "cli/rankwire"}})
        self._fixtures = defaultdict(set)
        self._records = {}
        self._failed = set()
        sys.addaudithook(self._audit)

    def _audit(self, event, args):
        if event == "open" and not isinstance(args[0], int):
            path = os.fsdecode(args[0])
            self._add_paths(path if os.path.isabs(path) else os.path.abspath(path))
        elif event in ("os.symlink", "os.link", "os.system", "ctypes.dlopen"):
            self._add_paths(str(args[0]))
        elif event == "support.binary":
            self._add_paths(args[0])
        elif event == "subprocess.Popen":
            _, words, cwd, env = args
            changed = [v for k, v in (env or os.environ).items() if self._inherited.get(k) != v]
            words = words if isinstance(words, list | tuple) else [words]
            # A program may import those beside it.
            text = re.sub(r"/\w+\.py\b", "", " ".join(map(str, [*words, cwd, *changed])))
            self._add_paths(text)

    def _add_paths(self, text):
        self._used[self._user].update(map(Path, _PATH.findall(text)))

    @contextlib.contextmanager
    def _on_behalf_of(self, user):
        before, self._user = self._user, user
        try:
            yield
        finally:
            self._user = before

    def _files_in(self, path):
        if path in (ROOT, BIN, ROOT / "dev"):
            return self._sources
        files = map(str, path.rglob("*") if path.is_dir() else [path])
        return [file for file in files if not _BY_PRODUCTS.search(file)]

    def _users_for(self, test):
        users = [test, *test.parents]
        for user in users:
            users += self._fixtures[user].difference(users)
        return users

    def _key(self, test):
        """With the names of files, since a new one may matter though no test has read it yet."""
        names = _always_counts(self._sources, test)
        names += [f for f in self._sources if f.endswith(".md") or f.startswith(f"{ROOT}/python/")]
        variables = [f"{k}={v}" for k, v in self._inherited.items() if "RANKWIRE_TEST_" in k]
        return [*names, *sorted(variables), self._inherited["PATH"], sys.executable]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        with self._on_behalf_of(
            collector.path if collector.path.is_dir() else collector.path.parent
        ):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef, request):
        shared = fixturedef.scope in ("session", "package")
        with self._on_behalf_of(fixturedef.argname if shared else self._user):
            try:
                return (yield)
            finally:
                # With `request` it may have asked for any that the test has by now.
                asks = "request" in fixturedef.argnames
                self._fixtures[self._user].update(
                    request.fixturenames if asks else fixturedef.argnames
                )

    @pytest.fixture(autouse=True)
    def _record_fixtures(self, request):
        yield
        self._fixtures[request.path].update(request.fixturenames)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if item.path not in self._records:
            if self._rerun:
                self._cache.forget(str(item.path))
            with self._on_behalf_of(None):
                self._records[item.path] = self._cache.load(str(item.path), self._key(item.path))
        with self._on_behalf_of(item.path):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        passed, _ = self._records[item.path]
        if item.nodeid in passed:
            pytest.skip(CACHED)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed:
            self._failed.add(item.path)
        # A slow test may depend on a package index, or on Git's history.
        elif report.when == "call" and report.passed and not item.get_closest_marker("slow"):
            self._records[item.path][0].add(item.nodeid)
        return report

    def pytest_sessionfinish(self, exitstatus):
        self._user = None
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return
        for test, (passed, files) in self._records.items():
            if test not in self._failed:
                used = {path for user in self._users_for(test) for path in self._used[user]}
                files.update(file for path in used for file in self._files_in(path))
                files.update(_always_counts(self._sources, test))
                self._cache.save(str(test), self._key(test), passed, files)


def pytest_addoption(parser):
    parser.addoption("--rerun-all", action="store_true", help="use no cached result")


def pytest_configure(config):
    config.pluginmanager.register(ResultCache(config.getoption("--rerun-all")))
