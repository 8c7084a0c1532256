"""Suites that run in the environment with the real PyTorch and Paddle."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.dev import frameworks, process
from tools.dev.bazel import Bazel

# Paddle's server runs any pickle that reaches it, and listens on every interface whatever its
# address. In a network namespace of its own, loopback is the only one.
_PRIVATE = ["unshare", "--user", "--map-root-user", "--net"]
_CLONE_NEWNET = 0x40000000
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "GLOG_minloglevel": "2",
    "RANKWIRE_LOG": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def ip_program() -> str:
    ip = shutil.which("ip") or shutil.which("/usr/sbin/ip")
    if ip is None or shutil.which("unshare") is None:
        raise process.DevError("this needs ip and unshare: install iproute2 and util-linux")
    return ip


def private() -> list[str]:
    """What goes before a command, to run it in a network namespace of its own."""
    return [*_PRIVATE, "sh", "-c", '"$0" link set lo up && exec "$@"', ip_program()]


def enter_network(namespace: str) -> None:
    """Moves this thread, and those that it starts, to the network namespace at that path."""
    with open(namespace, "rb") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET) != 0:
            raise process.DevError(f"setns failed: {os.strerror(ctypes.get_errno())}")


def python() -> list[str]:
    return [str(frameworks.python(sys.executable))]


def private_python() -> list[str]:
    """The command that runs that environment's Python in a network namespace of its own."""
    return [*private(), *python()]


def environment(folder: Path) -> dict[str, str]:
    env = process.isolated_environment(folder) | _SETTINGS | {"TMPDIR": str(folder)}
    return env | {k: v for k, v in os.environ.items() if k.startswith("RANKWIRE_BENCH_")}


def run_module(
    interpreter: list[str], binaries: Path, module: str, *args: str, packages: Sequence[Path] = ()
) -> None:
    path = os.pathsep.join(map(str, [binaries / "python", *packages]))
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        env = environment(Path(folder)) | {"PYTHONPATH": path}
        if process.run([*interpreter, "-m", module, *args], env) != 0:
            raise process.DevError(f"{module} failed; see the messages above")


def suite(module: str, **peers: Sequence[str]) -> Callable[[Bazel], None]:
    """`peers` are further packages, which are installed first: the suite has no way out."""

    def run(bazel: Bazel) -> None:
        packages = [frameworks.extra_packages(python()[0], *each) for each in peers.items()]
        run_module(private_python(), bazel.build(["//python"]), module, packages=packages)

    return run
