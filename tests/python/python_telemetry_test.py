"""The metrics and the audit log of a Python worker, and what they call a pickled call."""

import os
import socket
import subprocess
import sys

from support.command import WAIT_LIMIT, binary

PROGRAM = """
import pathlib, sys, urllib.request
import rankwire

rankwire.init(metrics=sys.argv[1], audit_log=pathlib.Path(sys.argv[2]))
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(f"http://{sys.argv[1]}/metrics").read().decode())
rankwire.shutdown()
"""


def test_init_passes_on_the_metrics_address_and_the_audit_log(tmp_path):
    log = tmp_path / "audit.jsonl"
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        page = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, f"127.0.0.1:{held.getsockname()[1]}", log],
            env={**os.environ, "PYTHONPATH": binary("python")},
            text=True,
            timeout=WAIT_LIMIT,
        )
    assert 'job_name="default",state="RUNNING"} 1\n' in page
    assert '"event":"joined"' in log.read_text()


def test_metrics_count_a_pickled_call_under_its_functions_name(run, reserve_address, transport):
    run("labels.in_metrics", 2, reserve_address())


def test_a_timeout_and_a_loss_name_the_pickled_function(run):
    run("labels.in_errors", 2, killed=[1])
