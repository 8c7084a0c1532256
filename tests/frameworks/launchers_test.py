"""`rankwire.init()` with no arguments, under each launcher."""

import shutil

import pytest


def job_of(count):
    return [[f"worker{rank}", rank, count, "127.0.0.1", True] for rank in range(count)]


def test_a_process_with_no_launcher_is_a_world_of_one(plain):
    assert plain.run(plain.executable, plain.program("placed"), "RANK", private=False) == job_of(1)


def test_mpirun_needs_only_the_masters_address(plain):
    mpirun = shutil.which("mpirun.openmpi") or pytest.skip("needs Open MPI: install openmpi-bin")
    reports = plain.run(
        *(mpirun, "--allow-run-as-root", "--oversubscribe", "-n", 3),
        *(plain.executable, plain.program("placed"), "OMPI_COMM_WORLD_RANK"),
        env={"RANKWIRE_MASTER": "127.0.0.1:7000"},
    )
    assert reports == job_of(3)


def test_the_variables_that_srun_documents_are_enough(plain):
    """From srun(1), for a step of two tasks in an allocation of eight."""
    step = {
        "SLURM_JOB_ID": "4242",
        "SLURM_JOB_NODELIST": "localhost",
        "SLURM_NTASKS": "8",
        "SLURM_STEP_ID": "3",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_TASKS": "2",
    }
    tasks = 'SLURM_PROCID=0 SLURM_LOCALID=0 "$@" & SLURM_PROCID=1 SLURM_LOCALID=1 "$@" && wait $!'
    program = (plain.executable, plain.program("placed"), "SLURM_PROCID")
    assert plain.run("sh", "-c", tasks, "sh", *program, env=step) == job_of(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rendezvous",
    [["--master-addr=127.0.0.1"], ["--standalone", "--local-addr=127.0.0.1"]],
    ids=["static", "standalone"],
)
def test_torchrun_places_workers_that_also_have_a_process_group(frameworks, rendezvous):
    reports = frameworks.run(
        *(frameworks.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous),
        *(frameworks.program("placed"), "RANK", "--process-group"),
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert reports == job_of(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [["--run_mode=collective"], ["--run_mode=rpc", "--master=127.0.0.1:7000"]],
    ids=["collective", "rpc"],
)
def test_paddles_launcher_places_workers(frameworks, mode):
    reports = frameworks.run(
        *(frameworks.executable, "-m", "paddle.distributed.launch", *mode),
        *("--host=127.0.0.1", "--nproc_per_node=2"),
        *(frameworks.program("placed"), "PADDLE_TRAINER_ID"),
        env={"PORT_RANGE": "10000:11000"},  # Clear of those that the kernel gives connections.
    )
    assert reports == job_of(2)
