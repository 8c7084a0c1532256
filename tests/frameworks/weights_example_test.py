"""examples/weights.py, run as its comment says, on the real model."""

import re

import pytest

from tools.dev import pins, toolchain
from tools.dev.frameworks import extra_packages
from tools.dev.process import ROOT

_DOWNLOAD = """
from transformers import AutoModelForCausalLM, AutoTokenizer
for kind in (AutoModelForCausalLM, AutoTokenizer):
    kind.from_pretrained("distilbert/distilgpt2")
"""


@pytest.fixture
def transformers(frameworks, monkeypatch):
    """Has the model in its cache, since the job's network has no way out."""
    folder = extra_packages(frameworks.executable, "transformers", pins.TRANSFORMERS)
    python = frameworks.with_folder(folder)
    monkeypatch.setenv("HF_HOME", str(toolchain.cache_folder() / "huggingface"))
    python.run(python.executable, "-c", _DOWNLOAD, private=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return python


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
