"""The example of docs/clients.md."""

from support.command import binary
from support.manual import ROOT, shown
from support.terminal import dialogue

from tools.dev import pins, toolchain


@shown("docs/clients.md", job="serve.py", calls="$ export COORDINATOR_NAME")
def test_stock_clients_call_a_python_job(terminal, job, calls):
    terminal.path.insert(0, toolchain.conda_prefix("grpcurl", pins.GRPCURL) / "bin")
    for name in ("examples", "proto"):
        (terminal.folder / name).symlink_to(ROOT / name)
    terminal.serve(job, ready="serving", PYTHONPATH=binary("python"))
    lines, outputs = zip(*dialogue(calls), strict=True)
    assert terminal.enter("\n".join(lines)) == "".join(outputs)
