"""`rankwire run` in place of torchrun: its flags, its variables, scripts and modules."""

import os
import signal
import subprocess
import sys

import pytest
from support.command import WAIT_LIMIT, binary, free_addresses, rankwire, succeed

PYTHON = {"PYTHON_EXEC": sys.executable}


def echo(text):
    return ["--no-python", "sh", "-c", f"echo {text}"]


def test_flags_have_two_spellings_and_variables():
    show = echo("$WORLD_SIZE $ROLE_NAME $TORCHELASTIC_MAX_RESTARTS $RANKWIRE_JOB $MASTER_ADDR")
    given = {"nproc_per_node": "2", "role": "actor", "max_restarts": "3", "rdzv_id": "7"}
    given |= {"nnodes": "1:1", "rdzv_backend": "c10d", "rdzv_endpoint": "elsewhere.invalid:0"}
    given |= {"monitor_interval": "5", "tee": "3", "rdzv_conf": "timeout=60,read_timeout=9"}
    variables = {f"PET_{name.upper()}": value for name, value in given.items()}
    for output in (
        succeed("run", *[f"--{name}={value}" for name, value in given.items()], *show),
        succeed("run", *[f"--{key.replace('_', '-')}={given[key]}" for key in given], *show),
        succeed("run", *show, env={**variables, "PET_STANDALONE": "0"}),
    ):
        assert sorted(output.splitlines()) == [f"[{n}] 2 actor 3 7 127.0.0.1" for n in range(2)]
    assert succeed("run", "-n", 1, *show, env=variables) == "[0] 1 default 0 default 127.0.0.1\n"


def test_on_one_node_the_master_port_is_the_scripts_to_listen_on():
    port = free_addresses(1)[0].rpartition(":")[2]
    listen = "s.create_server(('', int(p := os.environ['MASTER_PORT']))); print(p)"
    program = ("--no-python", sys.executable, "-c", f"import os, socket as s; {listen}")
    for flags in (["--master_port", port], ["--rdzv-endpoint", f"localhost:{port}"]):
        assert succeed("run", *flags, *program) == f"[0] {port}\n"


def test_a_certificate_names_the_job_whatever_the_rendezvous_id(tmp_path):
    ca, folder = tmp_path / "ca", tmp_path / "worker"
    succeed("certs", "init", ca)
    succeed("certs", "issue", "--ca", ca, "--role", "worker", "--job", "train", "--out", folder)
    show = ("--rdzv-id", 7, *echo("$RANKWIRE_JOB"))
    assert succeed("run", "--certs", folder, *show) == "[0] train\n"
    variables = {"RANKWIRE_CERTS": str(folder), "RANKWIRE_SECRET": ""}
    assert succeed("run", *show, env=variables) == "[0] train\n"


def test_cpu_counts_the_cores_that_may_be_used():
    core = {min(os.sched_getaffinity(0))}
    flags = ["--standalone", "--nproc-per-node", "cpu", *echo("$WORLD_SIZE")]
    assert succeed("run", *flags, preexec_fn=lambda: os.sched_setaffinity(0, core)) == "[0] 1\n"


def test_gpu_and_auto_count_the_devices_of_the_drivers_double():
    env = {"LD_LIBRARY_PATH": os.path.dirname(binary("tests/doubles/libcuda.so.1"))}
    for word in ("gpu", "auto"):
        output = succeed("run", "--nproc-per-node", word, *echo("$WORLD_SIZE"), env=env)
        assert sorted(output.splitlines()) == ["[0] 2", "[1] 2"]


def test_python_runs_a_script_or_a_module_and_an_executable_keeps_its_interpreter(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("#!/bin/echo\nimport sys\nprint(sys.executable, *sys.argv[1:])\n")
    ran = f"[0] {sys.executable} -m 1\n"
    for words in (["train.py"], ["-n", 1, "train.py"], ["-m", "train"]):
        assert succeed("run", *words, "-m", 1, cwd=tmp_path, env=PYTHON) == ran
    script.chmod(0o755)
    assert succeed("run", "./train.py", "-m", 1, cwd=tmp_path, env=PYTHON) == ran
    for flags in (["-n", 1], ["--no_python"]):
        assert succeed("run", *flags, "./train.py", cwd=tmp_path) == "[0] ./train.py\n"

    command = [sys.executable, binary("python/rankwire/__main__.py"), "run", script, "-m", "1"]
    env = {"HOME": str(tmp_path), "PATH": "/absent", "PYTHONSAFEPATH": "1"}
    assert subprocess.check_output(command, env=env, text=True, timeout=WAIT_LIMIT) == ran


def test_redirected_and_filtered_streams_go_only_to_the_files(tmp_path):
    flags = ["--nproc-per-node", 3, "-r", 3, "-t", "0:1,1:2,2:3", "--local-ranks-filter", "0,1"]
    program = echo("out; printf err$RANK >&2; exit $((RANK / 2))")
    done = rankwire("run", *flags, "--log-dir", tmp_path, *program)
    assert done.stdout == "[0] out\n"
    assert [line for line in done.stderr.splitlines() if line[0] == "["] == ["[1] err1"]
    assert "    err2\n" in done.stderr
    assert [len(each.read_text()) for each in tmp_path.iterdir()] == [len("out\nerr0")] * 3


def test_launchers_without_a_node_rank_get_one(launch, master):
    flags = ["--nnodes", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", master]
    nodes = [launch(*flags, *echo("$GROUP_RANK $RANK")) for _ in range(3)]
    assert [node.finish() for node in nodes] == [0] * 3
    assert sorted(node.output for node in nodes) == [f"[{n}] {n} {n}\n" for n in range(3)]


def test_slurm_gives_the_node_rank(launch, master):
    flags = ["-n", 1, "--nnodes", 2, "--master", master, *echo("$RANK")]
    step = {**os.environ, "SLURM_STEP_NUM_NODES": "2"}
    nodes = [launch(*flags, env={**step, "SLURM_NODEID": node}) for node in "10"]
    assert [(node.finish(), node.output) for node in nodes] == [(0, "[1] 1\n"), (0, "[0] 0\n")]


@pytest.mark.parametrize(("flags", "variable"), [([], "0"), (["--shutdown_timeout=0.1"], "600")])
def test_the_shutdown_timeout_sets_when_workers_are_killed(launch, flags, variable):
    env = {**os.environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": variable}
    job = launch("-n", 1, *flags, "sh", "-c", "trap '' TERM; echo ready; sleep 20", env=env)
    job.await_output("ready")
    job.process.send_signal(signal.SIGTERM)
    job.wait()
    assert "sending SIGKILL to 1 worker" in job.log


def test_what_cannot_be_honoured_is_refused_by_name_with_a_remedy():
    for flags, remedy in {
        "--nnodes 1:4": "--elastic",
        "--rdzv-backend etcd": "use c10d",
        "--rdzv-conf is_host=1": "--node-rank",
        "--nproc-per-node xpu": "takes a number",
        "--numa-binding node": "numactl",
        "--virtual-local-rank": "LOCAL_RANK",
        "--signals-to-handle SIGTERM,SIGALRM": "use those",
        "--redirects 3": "--log-dir",
        "--tee 0:4": "0:1,1:2",
        "--shutdown-timeout -1": "seconds",
        "--standalone --nnodes 2": "--rdzv-endpoint",
        "--module --no-python": "not both",
        "--nproc-per-node 2 -n 2": "only one",
        "--master-port 1 --master localhost:2": "only one",
    }.items():
        done = rankwire("run", *flags.split(), "train.py")
        assert (done.returncode, done.stdout) == (2, "")
        assert flags.split()[0] in done.stderr
        assert remedy in done.stderr
    assert "PET_NNODES" in rankwire("run", "train.py", env={"PET_NNODES": "1:2"}).stderr
