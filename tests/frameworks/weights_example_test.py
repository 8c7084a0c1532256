"""examples/weights.py, run as its comment says, on the real model."""

import re

import pytest

from tools.dev.process import ROOT


@pytest.mark.slow
def test_three_workers_generate_the_trainers_text_after_a_kill(transformers, transport, tmp_path):
    log = tmp_path / "log"
    transformers.run(
        *("sh", "-c", '"$@" >"$0"', log, transformers.command, "run", "-n", 4, "--elastic", "--"),
        *(transformers.executable, ROOT / "examples/weights.py"),
    )
    output = log.read_text()
    assert re.findall(r"\[0\] published version (\d)", output) == list("123456"), output
    # Only the replacement fetches after the regroup, and it goes straight to the last version.
    assert re.findall(r"\[(\d)\] generation 2: fetched version (\d)", output) == [("2", "6")], (
        output
    )
    texts = dict(re.findall(r"\[(\d)\] generates (.*)", output))
    assert texts == dict.fromkeys("0123", texts["0"]), output
    assert "publishes its weights" in texts["0"], output
    assert "publishes" not in re.search(r"untrained, it was (.*)", output)[1], output
