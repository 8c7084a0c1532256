"""What a Python spare of `rankwire run --spares` finds in os.environ."""

import json
import re
import shlex
import sys

READS_ITS_VARIABLES = """
import json, os, subprocess, sys
from os import environ
if "RANKWIRE_SPARE" in environ:
    early = environ["LOCAL_RANK"]
    environ["ROLE_RANK"] = "its own"
    import rankwire
    print("ready", early, environ["WORLD_SIZE"], "RANK" in environ, flush=True)
    print("local rank", os.getenv("LOCAL_RANK", 0))
    assert environ.pop("ROLE_RANK") == "its own"
    environ["ROLE_RANK"] = "1"
    assert subprocess.check_output("echo $RANK $RANKWIRE_SPARE", shell=True) == b"1\\n"
print(json.dumps(dict(environ)))
"""


def test_a_python_spare_that_reads_its_rank_waits_and_gets_a_replacements_variables(
    launch, tmp_path
):
    report = shlex.join([sys.executable, "-c", READS_ITS_VARIABLES])
    fail = "until [ -e fail ]; do sleep 0.01; done; exit 7"
    script = f"case $RANK in 1) {report}; {fail};; unassigned-spare) exec {report};; esac"
    flags = ["--group", "a=1", "--group", "b=1", "--elastic", "--spares", 1]
    job = launch(*flags, "sh", "-c", script, cwd=tmp_path)
    job.await_output(r"\[spare\] ready unassigned-spare 2 True\n")
    (tmp_path / "fail").touch()
    assert job.wait() == 0, job.output + job.log
    assert "[1] local rank 1\n" in job.output
    first, promoted = map(json.loads, re.findall(r"\[1\] (\{.*)", job.output))
    news = ["RANKWIRE_JOIN_RUNNING", "RANKWIRE_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"]
    shells = {"SHLVL": "", "_": ""}
    assert promoted | shells == first | dict.fromkeys(news, "1") | shells
