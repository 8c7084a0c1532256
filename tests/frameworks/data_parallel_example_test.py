"""examples/data_parallel.py, beside the plain DDP script that it is made from."""

import difflib
import os
import re
import signal

import pytest

from tools.dev.process import ROOT

EXAMPLE = ROOT / "examples/data_parallel.py"

_TO_PLAIN = {
    "import rankwire.torch\n": "",
    '@rankwire.torch.resilient("gloo")\n': "",
    "state: rankwire.torch.State": "",
    '    """After a loss this runs again, from the last commit."""\n': "",
    "state.step, ": "",
    "        state.commit()\n": "",
    "train(rankwire.torch.State(model=model, optimizer=optimizer, scheduler=scheduler))\n": (
        'torch.distributed.init_process_group("gloo")\ntrain()\n'
    ),
    "rankwire.shutdown()\n": "",
}


def plain_script():
    text = EXAMPLE.read_text()
    for ours, plain in _TO_PLAIN.items():
        text = text.replace(ours, plain)
    return text


def test_it_differs_from_a_plain_script_by_under_ten_lines():
    ours, plain = EXAMPLE.read_text(), plain_script()
    assert not re.search("rankwire|state", plain.split('"""', 2)[2])
    changes = difflib.SequenceMatcher(None, plain.splitlines(), ours.splitlines()).get_opcodes()
    assert sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal") < 10


@pytest.mark.slow
def test_after_a_kill_it_learns_exactly_what_the_plain_script_does(training, launch, tmp_path):
    env = {**os.environ, **training.variables(), "GLOO_SOCKET_IFNAME": "lo"}
    python = ("--", training.executable, "-u")
    job = launch("-n", 2, "--elastic", "--spares", 1, *python, EXAMPLE, env=env)
    (victim,) = job.await_output(r"\[0\] step 100: .* in process (\d+)\n")
    os.kill(int(victim), signal.SIGKILL)
    assert job.finish() == 0, job.log
    assert re.search(r"training goes on from step [1-5]\d\d, with 2 workers", job.log), job.log
    accuracies = re.findall(r"held-out images: (\S+)", job.output)
    assert len(accuracies) == 2 and all(float(each) >= 0.93 for each in accuracies)

    # PyTorch's own store listens on every interface, so this one gets a private network.
    script, log = tmp_path / "plain.py", tmp_path / "log"
    script.write_text(plain_script())
    launcher = (training.command, "run", "-n", 2)
    training.run("sh", "-c", '"$@" >"$0"', log, *launcher, *python, script, env=env)
    figures = r"\[\d\] (?:step 500: loss|accuracy .*:) \S+"
    assert sorted(re.findall(figures, job.output)) == sorted(re.findall(figures, log.read_text()))
