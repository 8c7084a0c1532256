"""`./dev test`: the Criterion tests through Bazel, then pytest, in each configuration."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlparse

from tools.dev import pins, process, toolchain
from tools.dev.bazel import Bazel
from tools.dev.results import Case, read_report, summarize, wholly_passed
from tools.package import gpu_tests

_BAZEL_TESTS_FAILED = 3
_BAZEL_NO_TESTS = 4
_PYTEST_NO_TESTS = 5

_ON_A_GPU = "tests/gpu/device_test.py"

# Their Pythons load ASan's runtime first, which a sanitized extension needs.
_EXTENSION = ("tests/python", "tests/diagnosis/debugger_test.py")

# Packages are never sanitized, and the rest import the extension without that runtime.
_NOT_SANITIZED = (
    *("tests/frameworks", "tests/packaging", "tests/gpu/python_rehearsal_test.py"),
    *(f"tests/diagnosis/{name}_test.py" for name in ("healthy", "verdict")),
    "tests/server/languages/python_job_test.py",
    *(f"tests/docs/guide_{name}_test.py" for name in ("dev", "gpu_archive", "prefix", "python")),
    *("tests/docs/guide_source_test.py", "tests/docs/manual_clients_test.py"),
    _ON_A_GPU,  # CUDA wants addresses that ASan keeps for itself.
)

# These take longest, and Criterion's tests run most of their C under the sanitizers. So without
# `--all` they run only in the ordinary build.
_SANITIZED_ONLY_WITH_ALL = (
    *("tests/hosts", "tests/coordinator/scale"),
    *(f"tests/coordinator/failover/{name}_test.py" for name in ("etcd", "takeover")),
    *(f"tests/python/python_{name}_test.py" for name in ("api", "network", "snapshot", "group")),
)

# It leaves out, under ASan, the forks in the middle of traffic.
_ALWAYS_IN_BOTH_BUILDS = {"//tests/agent:lifecycle_test"}

# What `--tsan --quick` builds and runs: calls on both transports, the pool, and coordination.
_QUICK_FOR_RACES = (
    "//tests/client:calls_on_grpc_test",
    "//tests/client:calls_on_shared_memory_test",
    "//tests/common/threads/...",
    "//tests/agent/coordination/...",
)


@dataclass(frozen=True)
class Selection:
    pattern: str | None
    slow: bool
    cached: bool


def _read_events(events: Path) -> list[Case]:
    """Returns the cases of every test binary in a log of Bazel's build events."""
    cases = []
    for line in events.read_text(encoding="utf-8").splitlines():
        event = json.loads(line)
        if result := event.get("testResult"):
            outputs = {
                file["name"]: Path(unquote(urlparse(file["uri"]).path))
                for file in result.get("testActionOutput", [])
            }
            status = result["status"]
            failure = None if status == "PASSED" else f"{status}; see {outputs.get('test.log')}"
            label = event["id"]["testResult"]["label"]
            cached = "cachedLocally" in result or "cachedRemotely" in result.get(
                "executionInfo", {}
            )
            report = read_report(label, outputs.get("test.xml"), failure)
            cases += [replace(case, cached=cached) for case in report]
    return cases


def _criterion(
    bazel: Bazel, arguments: Sequence[str], select: Selection, scratch: Path
) -> list[Case]:
    events = scratch / "events.json"
    status = bazel.run(
        "test",
        f"--cache_test_results={'auto' if select.cached else 'no'}",
        "--show_result=0",
        "--test_summary=terse",
        f"--build_event_json_file={events}",
        *([f"--test_filter={select.pattern}"] if select.pattern else []),
        *([] if select.slow else ["--test_tag_filters=-slow"]),
        *arguments,
    )
    if status not in (0, _BAZEL_TESTS_FAILED, _BAZEL_NO_TESTS):
        return [Case("bazel test", "failed", f"exit status {status}")]
    return _read_events(events)


def _environment(bazel: Bazel, binaries: Path, scratch: Path) -> dict[str, str]:
    env = {
        **process.isolated_environment(scratch / "config"),
        "RANKWIRE_DEV_CACHE": str(toolchain.cache_folder()),
        "RANKWIRE_TEST_BIN": str(binaries),
        "RANKWIRE_TEST_GPU_DEPS": str(toolchain.gpu()),
        "RANKWIRE_TEST_OUTPUT_BASE": bazel.output("info", "output_base").strip(),
        "RANKWIRE_TEST_PYTHON": sys.executable,
    }
    # Or each of the tests' hundreds of Pythons would compile what it imports again.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    # Tests get another home folder, but their pip must still find the user's package index.
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for file in (config / "pip/pip.conf", Path.home() / ".pip/pip.conf"):
        if file.exists():
            env.setdefault("PIP_CONFIG_FILE", str(file))
    return env


def _pytest(
    env: dict[str, str], paths: Sequence[str], select: Selection, scratch: Path
) -> list[Case]:
    prefix = toolchain.conda_prefix("test-tools", pins.TEST_TOOLS)
    cases = []
    # Most tests mainly wait, so more files run at once than there are cores.
    together = ["-n", "5", "--dist=loadfile", "--no-loadscope-reorder"]
    for report, flags in (
        (scratch / "together.xml", [*together, "-m", "not alone and not slow"]),
        (scratch / "alone.xml", ["-m", "alone or slow" if select.slow else "alone and not slow"]),
    ):
        status = process.run(
            [
                *(prefix / "bin/python", "-E", "-s", "-m", "pytest", f"--junitxml={report}"),
                *("-p", "tests.support.result_cache", *([] if select.cached else ["--rerun-all"])),
                *(["-k", select.pattern] if select.pattern else []),
                *flags,
                *paths,
            ],
            env,
        )
        failure = None if status in (0, _PYTEST_NO_TESTS) else f"exit status {status}"
        cases += read_report("pytest", report, failure)
    return cases


def _asan_runtime() -> str:
    """With the C++ library, whose functions ASan looks up as it starts."""
    asan = process.output([os.environ.get("CC", "gcc"), "-print-file-name=libasan.so"]).strip()
    return f"{asan}:{toolchain.libraries() / 'lib/libstdc++.so.6'}"


def _configuration(
    bazel: Bazel, select: Selection, sanitizer: str | None = None, without: Collection[str] = ()
) -> list[Case]:
    """`without` has labels of Criterion's binaries, and paths of pytest's files."""
    flags = [f"--config={sanitizer}"] if sanitizer else []
    labels = [f"-{each}" for each in sorted(without) if each.startswith("//")]
    try:
        binaries = bazel.build(["--", "//...", *labels], flags)
    except process.DevError as error:
        return [Case("bazel build", "failed", str(error))]
    with tempfile.TemporaryDirectory(prefix="rankwire-test-") as folder:
        scratch = Path(folder)
        cases = _criterion(bazel, [*flags, "--", "//tests/...", *labels], select, scratch)
        env = _environment(bazel, binaries, scratch)
        ignored = [each for each in without if each.endswith(".py")]
        if sanitizer:
            ignored += _NOT_SANITIZED
        if sanitizer and not select.slow:
            ignored += _SANITIZED_ONLY_WITH_ALL
        if sanitizer == "asan":
            env["RANKWIRE_TEST_PRELOAD"] = _asan_runtime()
        elif sanitizer:
            ignored += _EXTENSION
        return cases + _pytest(env, [f"--ignore={path}" for path in ignored], select, scratch)


def _report(cases: list[Case], select: Selection) -> bool:
    if not cases:
        raise process.DevError(f"no test matches {select.pattern!r}")
    print(summarize(cases))
    return all(case.outcome != "failed" for case in cases)


def run_on_gpu(bazel: Bazel, select: Selection) -> bool:
    binaries = bazel.build(gpu_tests.TARGETS)
    with tempfile.TemporaryDirectory(prefix="rankwire-test-") as folder:
        env = _environment(bazel, binaries, Path(folder))
        # No file tells that the driver or the device has changed.
        cases = _pytest(env, [_ON_A_GPU], replace(select, cached=False), Path(folder))
    return _report(cases, select)


def run_for_races(bazel: Bazel, select: Selection, *, quick: bool) -> bool:
    toolchain.require_criterion()
    if not quick:
        return _report(_configuration(bazel, select, "tsan"), select)
    with tempfile.TemporaryDirectory(prefix="rankwire-test-") as folder:
        arguments = ["--config=tsan", "--build_tests_only", *_QUICK_FOR_RACES]
        return _report(_criterion(bazel, arguments, select, Path(folder)), select)


def run(bazel: Bazel, select: Selection, *, quick: bool) -> bool:
    toolchain.require_criterion()
    if quick:
        return _report(_configuration(bazel, select), select)
    sanitized = _configuration(bazel, select, "asan")
    process.say("in the build that is shipped, without the sanitizers")
    passed = set() if select.slow else wholly_passed(sanitized) - _ALWAYS_IN_BOTH_BUILDS
    ordinary = _configuration(bazel, select, without=passed)
    cases = [replace(case, name=f"[asan] {case.name}") for case in sanitized]
    return _report(cases + ordinary, select)
