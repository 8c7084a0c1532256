"""`rankwire.torch.Store` and `init_process_group`, under real PyTorch and Gloo."""

import re

import pytest

from tools.dev.process import ROOT

slow = pytest.mark.slow

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def run(pytorch):
    def program(name, argument):
        command = (pytorch.executable, pytorch.program(name), argument)
        return pytorch.run(*command, env=LOOPBACK)

    return program


def regrouped(size):
    """Each worker's generation and rank, and its sums of all ranks' bits in two groups."""
    return [[2, rank, (1 << size) - 1, (1 << size) - 1] for rank in range(size)]


@slow
def test_a_program_gets_the_same_results_as_from_tcpstore_up_to_ddp(run):
    ours = run("torch_store", "rankwire")
    assert ours == run("torch_store", "tcp")
    assert [results[-3:-1] for results in ours] == [["[3]", "[3]"]] * 2
    assert all(results[-1].endswith("[[1.5, 3.0]])") for results in ours)


@pytest.mark.parametrize(
    "loss",
    [
        "killed",
        "half_sent",
        *(
            pytest.param(each, marks=slow)
            for each in [
                "frozen",
                "bystander",
                "frozen_while_connecting",
                "never_woken",
                "checked_for_debugging",
            ]
        ),
    ],
)
def test_survivors_get_out_of_gloo_and_start_a_smaller_group(run, loss):
    assert run("torch_group", loss) == regrouped(2)


@slow
@pytest.mark.parametrize("loss", ["replaced", "replaced_before_the_start"])
def test_a_replacement_starts_the_next_group_with_the_survivors(run, loss):
    assert run("torch_group", loss) == regrouped(3)


@slow
def test_a_wait_for_a_key_ends_with_the_name_of_the_lost_worker(run):
    assert run("torch_group", "store_wait") == [[[1], True]] * 2


@slow
def test_each_generation_starts_empty_and_old_keys_do_not_pile_up(run):
    sizes = {size for worker in run("torch_group", "generations") for size in worker}
    assert len(sizes) == 1


@slow
def test_the_stores_of_old_generations_are_freed(run):
    assert run("torch_group", "forgotten_stores") == [[False, False, True, True]] * 3


@slow
def test_deleted_keys_leave_nothing_behind(run):
    assert run("torch_group", "churn") == [[["kept0", "kept1", "kept2"], 4]] * 3


def test_an_operation_is_one_request_and_a_prefix_hides_none(pytorch):
    (requests,) = pytorch.run(pytorch.executable, pytorch.program("torch_store_requests"))
    assert len(requests) > 10
    assert set(requests.values()) == {1}, requests


@pytest.mark.parametrize("launched", [True, pytest.param(False, marks=slow)])
def test_the_init_method_rankwire_starts_a_group_and_ends_in_good_order(pytorch, launched):
    program = (pytorch.executable, pytorch.program("torch_init_method"))
    launcher = (pytorch.command, "run", "-n", 2, "--") if launched else ()
    assert pytorch.run(*launcher, *program, env=LOOPBACK) == [[3, 3, 3, 3]] * 2


@slow
def test_a_program_that_recovers_by_hand_goes_on_learning_after_a_kill(training, tmp_path):
    log = tmp_path / "log"
    training.run(
        *("sh", "-c", '"$@" >"$0"', log, training.command, "run", "-n", 3, "--elastic", "--"),
        *(training.executable, ROOT / "tests/frameworks/programs/data_parallel_by_hand.py"),
        env=LOOPBACK,
    )
    output = log.read_text()
    before, after = (
        [float(loss) for loss in re.findall(rf"generation {number}, .* loss (\S+)", output)]
        for number in (1, 2)
    )
    assert after[-1] < after[0] < before[-1] < before[0], output
    assert float(re.search(r"held-out images: (\S+)", output)[1]) >= 0.93, output
