"""Suites that run in the environment with the real PyTorch and Paddle."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tools.dev import frameworks, process
from tools.dev.bazel import Bazel

# Paddle's server runs any pickle that reaches it, and listens on every interface whatever its
# address. In a network namespace of its own, loopback is the only one.
_PRIVATE = ["unshare", "--user", "--map-root-user", "--net"]
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "GLOG_minloglevel": "2",
    "RANKWIRE_LOG": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def suite(module: str) -> Callable[[Bazel], None]:
    def run(bazel: Bazel) -> None:
        ip = shutil.which("ip") or shutil.which("/usr/sbin/ip")
        if ip is None or shutil.which("unshare") is None:
            raise process.DevError("this needs ip and unshare: install iproute2 and util-linux")
        package = bazel.build(["//python"]) / "python"
        python = frameworks.python(sys.executable)
        private = [*_PRIVATE, "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
        with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
            env = process.isolated_environment(Path(folder)) | _SETTINGS
            env |= {k: v for k, v in os.environ.items() if k.startswith("RANKWIRE_BENCH_")}
            env |= {"PYTHONPATH": str(package), "TMPDIR": folder}
            if process.run([*private, python, "-m", module], env) != 0:
                raise process.DevError(f"{module} failed; see the messages above")

    return run
