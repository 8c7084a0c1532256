"""Interpreters that have transformers."""

import pytest

from tools.dev import pins, toolchain
from tools.dev.frameworks import extra_packages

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
