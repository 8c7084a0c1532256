"""Records a trace with `rankwire trace`, and reads it."""

import collections
import contextlib
import json
import signal
import subprocess
from types import SimpleNamespace

from support.command import WAIT_LIMIT, assert_no_finding, binary


@contextlib.contextmanager
def recording(path, *flags):
    """Records for as long as the block runs. Then the result has `status`, `log` and `spans`."""
    command = [binary("cli/rankwire"), "trace", "--seconds", 600, "--out", path, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            result = SimpleNamespace(log="")
            while "rankwire: recording " not in result.log:
                line = process.stderr.readline()
                assert line, result.log
                result.log += line
            yield result
            process.send_signal(signal.SIGINT)
            result.log += process.stderr.read()
            result.status = process.wait(WAIT_LIMIT)
        finally:
            process.kill()
    assert_no_finding(result.log)
    result.spans = read(path)


def read(path):
    """The spans in the order of their starts. An async one has no `track`."""
    names, begun, spans = {}, {}, []
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["name"] in {"process_name", "thread_name"} and event["ph"] == "M":
            names[event["pid"], event["name"] == "thread_name" and event["tid"]] = event["args"]
        elif event["ph"] == "e":
            begun.pop(event["id2"]["local"]).end = event["ts"]
        elif event["ph"] != "M":
            span = SimpleNamespace(kind=event["cat"], name=event["name"], args=event["args"])
            span.process, span.start = names[event["pid"], False]["name"], event["ts"]
            if event["ph"] == "b":
                assert begun.setdefault(event["id2"]["local"], span) is span
                span.track = None
            else:
                span.track = names[event["pid"], event["tid"]]["name"]
                span.end = span.start + event["dur"]
            spans.append(span)
    assert not begun
    spans.sort(key=lambda span: (span.start, -span.end))
    open_ends = collections.defaultdict(list)
    for span in spans:
        ends = open_ends[span.process, span.track] if span.track else []
        ends[:] = [end for end in ends if end > span.start]
        assert 0 <= span.start <= span.end <= min(ends, default=span.end), f"{span} does not nest"
        ends.append(span.end)
    return spans


def select(spans, kind, rank):
    return [span for span in spans if span.kind == kind and span.process.endswith(f"(rank {rank})")]
