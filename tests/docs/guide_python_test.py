"""The Python programs of the README and the guides."""

import os
import re
import sys

import pytest
from support.command import free_addresses
from support.guide import assert_prints_its_comments, built, shell, with_this_build
from support.installed import PYTHON_GREETINGS, ROOT
from support.manual import shown

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@shown("README.md", program="import rankwire")
def test_the_first_example_is_the_file_and_also_runs_with_no_launcher(program, tmp_path):
    assert (ROOT / "examples/hello.py").read_text().endswith(program)
    (tmp_path / "hello.py").write_text(program)
    output = shell("python hello.py", tmp_path, built())
    assert output == "worker0 got 1024\nworker0 called worker0\n"


@shown("docs/development.md", commands="PYTHONPATH=")
def test_the_package_runs_from_the_build(commands):
    output = shell(with_this_build(commands), ROOT, {"PATH": built()["PATH"]})
    assert sorted(output.splitlines()) == PYTHON_GREETINGS


@shown("docs/python.md", program="def scale", command="run -n 2")
def test_calls(program, command, tmp_path):
    assert_prints_its_comments(program, command, tmp_path, built())


@shown("docs/python.md", program="rankwire.remote(", command="run -n 2")
def test_remote_references(program, command, tmp_path):
    assert_prints_its_comments(program, command, tmp_path, built())


@shown("docs/python.md", program="rankwire.regroup(", command="--elastic")
def test_going_on_after_a_loss(program, command, tmp_path):
    assert_prints_its_comments(program, command, tmp_path, built())


@shown("docs/snapshots.md", program="rankwire.publish(", command="run -n 2")
def test_snapshots(program, command, tmp_path):
    assert_prints_its_comments(program, command, tmp_path, built())


@shown("docs/groups.md", program="class Buffer", command="--group trainer=2")
def test_groups_and_actors(program, command, tmp_path):
    assert_prints_its_comments(program, command, tmp_path, built())


_JOB_TO_LOOK_AT = """
import rankwire
rankwire.init()
rankwire.publish("policy", [1.0])
rankwire.actor("rollout0", list, ("ab",), name="buffer")
print("ready")
input()
rankwire.barrier()
rankwire.shutdown()
"""


@shown("docs/groups.md", program='group="notebook"')
def test_a_notebook_looks_at_a_running_job(program, launch, tmp_path):
    env = {**os.environ, **built(), "RANKWIRE_JOB": "train"}
    job = launch("--group", "rollout=1", "--", sys.executable, "-c", _JOB_TO_LOOK_AT, env=env)
    job.await_output("ready")
    (tmp_path / "cell.py").write_text(program.replace("head:29777", job.coordinator))
    workers, buffer = shell("python -i < cell.py", tmp_path, built()).splitlines()
    assert re.fullmatch(r"\[WorkerInfo\(name='rollout0', .*, group='rollout'\)\]", workers)
    assert buffer == "['a', 'b']"
    job.process.stdin.write(b"\n")
    assert job.finish() == 0, job.log


@shown("docs/python.md", program="@rankwire.function", session="$ rankwire call")
def test_calls_by_name(program, session, launch, tmp_path):
    job = launch("-n", 2, "--", sys.executable, "-uc", program, env={**os.environ, **built()})
    job.await_output("serving until")
    # Another job may have the port that the command tries by default.
    env = {**built(), "RANKWIRE_COORDINATOR": job.coordinator}
    exchanges = re.findall(r"^\$ (.*)\n([^$]*)", session, re.MULTILINE)
    assert exchanges
    for command, reply in exchanges:
        assert shell(command, tmp_path, env).strip() == reply.strip()
    job.process.stdin.write(b"\n")
    assert job.finish() == 0, job.log


@shown("docs/gpu.md", program="unique_ids")
def test_the_members_of_a_ring_get_the_same_id_from_the_real_nccl(program, tmp_path):
    (tmp_path / "program.py").write_text(program)
    nccl = {"LD_LIBRARY_PATH": f"{os.environ['RANKWIRE_TEST_GPU_DEPS']}/lib"}
    env = {**built(), **nccl, **ON_LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    output = shell("rankwire run -n 4 -- python program.py", tmp_path, env)
    ids = [line.split()[1:] for line in sorted(output.splitlines())]
    everyone, pair = ids[3]
    assert ids == [[everyone], [everyone], [everyone, pair], [everyone, pair]]
    assert everyone != pair


@shown("docs/paddle.md", program="import rankwire.paddle")
def test_paddles_api(program, tmp_path):
    program = program.replace("127.0.0.1:8001", *free_addresses(1))
    assert_prints_its_comments(program, "python program.py", tmp_path, built())


@pytest.mark.slow
@shown("docs/pytorch.md", renamed="import rankwire.torch.rpc as", installed="rpc.install()")
def test_pytorchs_rpc(renamed, installed, frameworks, tmp_path):
    for program in (renamed, installed):
        assert_prints_its_comments(program, "python program.py", tmp_path, frameworks.variables())


@pytest.mark.slow
@shown("docs/pytorch.md", program="init_process_group", command="--elastic")
def test_a_process_group_goes_on_after_a_loss(program, command, frameworks, tmp_path):
    env = {**frameworks.variables(), **ON_LOOPBACK}
    assert_prints_its_comments(program, command, tmp_path, env)


@pytest.mark.slow
@shown("docs/recovery.md", program="import rankwire.torch", command="--elastic")
def test_resilient_training(program, command, cpu_pytorch, tmp_path):
    env = {**cpu_pytorch.variables(), **ON_LOOPBACK}
    assert_prints_its_comments(program, command, tmp_path, env)


_AROUND_THE_SHARDED_FUNCTION = """
import torch
from torch.distributed.fsdp import fully_shard

import rankwire.torch

def make_model():
    return torch.nn.Linear(4, 4)

{}
train(rankwire.torch.State())
rankwire.shutdown()
"""
_SHARDED_STEP = """model(torch.ones(4)).sum().backward()
    optimizer.step()
    state.commit()
    print(state.step, model.weight.to_local().shape)  # 1 torch.Size([4, 4])"""


@pytest.mark.slow
@shown("docs/recovery.md", function="fully_shard(")
def test_resilient_training_of_a_sharded_model(function, cpu_pytorch, tmp_path):
    program = _AROUND_THE_SHARDED_FUNCTION.format(function.replace("...", _SHARDED_STEP))
    env = {**cpu_pytorch.variables(), **ON_LOOPBACK}
    assert_prints_its_comments(program, "python program.py", tmp_path, env)


@pytest.mark.slow
@shown("docs/pytorch.md", command="parameter_server.py")
def test_the_parameter_server_example_learns_the_digits(command, training):
    output = shell(command, ROOT, training.variables())
    assert float(re.search(r"accuracy on 360 held-out images: ([\d.]+)", output)[1]) >= 0.93
