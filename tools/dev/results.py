"""The outcome of each test case, read from JUnit reports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

Outcome = Literal["passed", "failed", "skipped"]

# The reason with which pytest skips a test that has passed before.
CACHED = "passed before, and its inputs have not changed"


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Outcome
    reason: str = ""
    cached: bool = False


def _case(program: str, element: ElementTree.Element) -> Case:
    parts = filter(None, (element.get("classname"), element.get("name")))
    name = f"{program} {'/'.join(parts)}"
    if element.find("failure") is not None or element.find("error") is not None:
        return Case(name, "failed")
    if (skipped := element.find("skipped")) is not None:
        if skipped.get("message") == CACHED:
            return Case(name, "passed", cached=True)
        # For a whole module, pytest gives the reason as the text.
        return Case(name, "skipped", skipped.text or skipped.get("message") or "")
    return Case(name, "passed")


def read_report(program: str, report: Path | None, failure: str | None) -> list[Case]:
    """Returns a program's cases. `failure` says how the program itself failed, if it did.

    A crash, a timeout or a leak found at exit is in no case's record, so it counts as one more.
    """
    try:
        elements = list(ElementTree.parse(report or "").iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return [Case(program, "failed", failure or "it left no readable report")]
    cases = [_case(program, element) for element in elements]
    if failure and all(case.outcome != "failed" for case in cases):
        cases.append(Case(program, "failed", failure))
    return cases


def _source(case: Case) -> str:
    program, _, rest = case.name.partition(" ")
    return rest.partition("/")[0].replace(".", "/") + ".py" if program == "pytest" else program


def wholly_passed(cases: list[Case]) -> set[str]:
    """Returns the Bazel labels and pytest files of which no case has failed or been skipped."""
    return set(map(_source, cases)) - {_source(each) for each in cases if each.outcome != "passed"}


def summarize(cases: list[Case]) -> str:
    """Returns a line for each skip and each failure, the use of the cache, and the totals."""
    lines = [
        f"{outcome.upper()} {case.name}{': ' if case.reason else ''}{case.reason}"
        for outcome in ("skipped", "failed")
        for case in cases
        if case.outcome == outcome
    ]
    if cached := sum(case.cached for case in cases):
        lines.append(f"{cached} of {len(cases)} results came from the cache; --no-cache reruns all")
    totals = (
        f"{sum(case.outcome == outcome for case in cases)} {outcome}"
        for outcome in ("passed", "failed", "skipped")
    )
    return "\n".join([*lines, ", ".join(totals)])
