"""NCCL's process groups, under the real PyTorch with a double of its backend. No GPU takes part."""

import pytest

slow = pytest.mark.slow

LATER_STEPS = ["asynchronous_collective", "backward", "optimizer_step"]


@pytest.fixture
def run(pytorch):
    return lambda name: pytorch.run(pytorch.executable, pytorch.program("torch_nccl"), name)


@pytest.mark.parametrize(
    "when", ["lost_while_connecting", pytest.param("lost_while_connecting_a_subgroup", marks=slow)]
)
def test_a_loss_while_a_group_is_made_names_the_rank_and_the_rest_go_on(run, when):
    assert run(when) == [[[1], 2]] * 2


@pytest.mark.parametrize(
    "step", ["collective", *(pytest.param(each, marks=slow) for each in LATER_STEPS)]
)
def test_a_step_fails_if_its_kernels_are_aborted(run, step):
    assert run(step) == [[[1], 2]] * 2


@slow
def test_a_timeout_on_one_worker_ends_no_process_and_fails_the_step_on_all(run):
    assert run("timeout") == [["DistBackendError", 3]] * 3


@slow
def test_a_group_of_an_earlier_generation_is_refused(run):
    assert run("stale_group") == ["DistBackendError"] * 3


@slow
def test_an_aborted_collective_stays_refused_until_the_gradient_is_made_anew(run):
    assert run("aborted_work") == [[["DistBackendError"] * 6, -1]] * 2


@slow
def test_a_confirmed_collective_stays_good(run):
    assert run("confirmed_work") == [-9] * 3


@slow
def test_after_shutdown_a_group_is_refused_and_its_timeout_still_aborts_it(run):
    assert run("after_shutdown") == [["DistBackendError"] * 2] * 3


@slow
def test_other_groups_and_child_processes_keep_the_users_error_handling(run):
    assert run("error_handling") == [["0", None, "3"], ["0", "1", "1"], ["0", "2", "2"]]


@slow
def test_without_a_coordinator_the_workers_confirm_each_others_steps(pytorch):
    program = pytorch.program("torch_nccl")
    reports = pytorch.run(pytorch.executable, program, "without_a_coordinator", pytorch.command)
    assert reports == [[3, "DistBackendError"]] * 3


@slow
def test_a_worker_that_was_shut_out_is_not_confirmed_by_the_others(pytorch):
    command = (pytorch.executable, pytorch.program("torch_nccl"), "shut_out")
    assert pytorch.run(*command, env={"RANKWIRE_HEARTBEAT_TIMEOUT": "3"}) == [True] * 3


@slow
def test_no_way_out_of_a_program_crashes(pytorch):
    (statuses,) = pytorch.run(pytorch.executable, pytorch.program("torch_nccl_exit"))
    assert {way: status for way, status in statuses.items() if status} == {"exception": 1}


@slow
def test_nccl_is_told_of_a_named_interface_unless_the_user_has(run):
    assert run("interface") == [None, "=lo", "mine"]


@slow
def test_a_worker_keeps_its_device_when_its_rank_changes(frameworks):
    """PyTorch before 2.16 does not choose a device by the rank."""
    assert frameworks.run(frameworks.executable, frameworks.program("torch_nccl"), "device") == [
        [0, 0],
        [2, 2],
    ]
