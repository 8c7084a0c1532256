"""How long NCCL's ids take to reach every rank, beside PyTorch's TCPStore."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from tools.dev import frameworks, process
from tools.dev.bazel import Bazel


def run(bazel: Bazel) -> None:
    package = bazel.build(["//python"]) / "python"
    python = frameworks.python(sys.executable)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        env = process.isolated_environment(Path(folder)) | {
            "PYTHONPATH": str(package),
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "RANKWIRE_LOG": "error",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        if process.run([python, "-m", "bench.rings.exchange"], env) != 0:
            raise process.DevError("the benchmark of rings failed; see the messages above")
