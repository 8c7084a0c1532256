"""How a program hands its results to the test."""

import json
import traceback
from pathlib import Path


def report(rank, value):
    """Goes through a file, since launchers prefix, mix or divert what a worker prints."""
    Path(f"report-{rank}.json").write_text(json.dumps(value))


def outcome(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return "passed"
