"""`rankwire.torch.rpc`, alone and against the real `torch.distributed.rpc`."""

import pytest

# What the caller gets on PyTorch, and on Rankwire. docs/pytorch.md explains each.
DIFFERENCES = {
    "lambda": ("raises AttributeError", "7"),
    "subclass": ("'ValueError'", "'OwnError'"),
    "remote is an RRef": ("False", "True"),
    "copied reference": ("raises RuntimeError", "1"),
    "resize": ("raises RuntimeError", "torch.Size([9])"),
    "operator arguments": ("raises RuntimeError", "tensor([1., 1.])"),
    "own list": ("False", "True"),
    "script": ("tensor([2.])", "raises NotImplementedError"),
    "backward": ("None", "raises NotImplementedError"),
    "context": ("None", "raises NotImplementedError"),
}
# For `rpc_sync`, `rpc_async` and `remote`.
AT_THE_START = ["start raises RuntimeError"] * 3


def run(python, program, *args):
    (jobs,) = python.run(python.executable, python.program(program), *args)
    return jobs


@pytest.fixture(scope="module")
def theirs(frameworks):
    return run(frameworks, "torch_rpc", "torch.distributed.rpc")


@pytest.fixture(scope="module")
def ours(frameworks):
    return run(frameworks, "torch_rpc", "rankwire.torch.rpc")


@pytest.fixture(scope="module")
def own(pytorch):
    return run(pytorch, "torch_rpc_own")


@pytest.mark.slow
def test_a_job_gives_the_same_results_as_on_pytorch(theirs, ours):
    for rank in range(3):
        assert ours["main"][rank] == theirs["main"][rank]
    caller, callee, _ = ours["main"]
    assert caller["views"] == "[1.0, 1.0]"
    assert caller["nested"] == "['b', 'c', 'a', 'b']"
    assert caller["timeout"] == caller["remote KeyError"] == "raises RuntimeError"
    assert caller["freed"] == "(False, True)"
    assert caller["deferred proxies"] == "[(16, 16, 16), (21, 21, 21), (38, 38, 38)]"
    assert caller["more deferred than threads"] == "{780}"
    assert callee["served during shutdown"] == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("options", [[3, "raises RuntimeError", False, None, None, None], [3, None]]),
        ("abrupt", [["None", "raises RuntimeError"]] * 2),
        ("bad arguments", [[f"raises {x}Error" for x in ("Type", "Type", "Value", "Runtime")]]),
        ("unplaced", [["raises ValueError"] * 3]),
        ("same name", ["raises RuntimeError"] * 3),
        (
            "dynamic",
            [
                [0, "a", AT_THE_START, AT_THE_START, None],
                [5, "a", ["a", "b"], 5, None],
                [3, "a", ["a", "c"], 3, None],
            ],
        ),
    ],
)
def test_a_job_starts_and_ends_as_on_pytorch(theirs, ours, job, expected):
    assert ours[job] == theirs[job] == expected


@pytest.mark.slow
def test_errors_come_where_pytorch_raises_them(theirs, ours):
    expected = {
        "name": AT_THE_START,
        "rank": AT_THE_START,
        "pickle": ["start raises TypeError"] * 3,
        "left": ["start raises RuntimeError", *["result raises RuntimeError"] * 2],
        "proxy": "result raises RuntimeError",
    }
    assert ours["departed"][0] == expected
    # PyTorch's `remote` raises on the spot if its send has failed by the time that it returns.
    sooner = {**expected, "left": [*expected["left"][:2], "start raises RuntimeError"]}
    assert theirs["departed"][0] in (expected, sooner)


@pytest.mark.slow
def test_the_private_names_that_libraries_use_act_as_pytorchs(theirs, ours):
    expected = [
        [False, {"a": 0, "b": 1, "c": 2}, among_two, True, 30, True, [0, 1, 2]]
        for among_two in (0, *[{"b": -1, "c": -2}] * 2)
    ]
    assert ours["private names"] == theirs["private names"] == expected


@pytest.mark.slow
def test_the_differences_from_pytorch_are_the_documented_ones(theirs, ours):
    first, second = theirs["differences"][0], ours["differences"][0]
    assert {case: (first[case], second[case]) for case in first} == DIFFERENCES


def test_handlers_that_wait_on_futures_do_not_starve_a_pool_of_one(own):
    assert own["one thread"] == [[20, 20, *[["a", "a"]] * 3], None]


def test_handlers_that_wait_for_each_others_references_do_not_deadlock(own):
    assert own["crossed references"] == [60, 0, 0]


def test_torchscript_and_distributed_autograd_say_that_they_are_out_of_scope(own):
    (seen,) = own["out of scope"]
    said = [text.partition(" is out of scope")[0] for text in seen["scripts"] + seen["autograd"]]
    subjects = ["TorchScript"] * 12 + ["distributed autograd"] * 2
    assert said == [f"NotImplementedError: {subject}" for subject in subjects]
    assert "out of scope" not in seen["context afterwards"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("file", "use env://, or tcp://host:port"),
        ("query", "has a query"),
        ("device map", "device_maps and devices are not supported"),
        ("their device map", "device_maps and devices are not supported"),
        ("devices", "device_maps and devices are not supported"),
        ("threads", "num_worker_threads is 0"),
        ("timeout", "rpc_timeout is -2"),
        ("other rank", "joined as rank 0 of 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(own, case, words):
    said = own["unsupported options"][0][case]
    assert said.startswith("ConfigError")
    assert words in said


def test_pytorchs_own_options_backend_and_decorator_work(own):
    assert own["their objects"] == [[7, "a", None]] * 2


def test_rpc_starts_again_after_either_shutdown(own):
    expected = [x for name in "abc" for x in (name, None, "raises RuntimeError")]
    assert own["restarted"] == [expected]


@pytest.mark.parametrize("order", ["rpc first", "process group first"])
def test_rpc_shares_the_agent_with_a_process_group(own, order):
    assert own[order] == [[3, *[f"worker{rank}"] * 4, 1 - rank] for rank in (0, 1)]


def test_a_shared_agent_refuses_two_workers_of_one_name(own):
    assert ['two workers are named "twin"' in said for said in own["same name"]] == [True, True]


def test_every_rank_hears_of_two_workers_of_one_name_and_has_no_agent_left(own):
    said = 'ConfigError: two workers are named "b": give each its own name'
    assert own["same name at the start"] == [[said, "raises RuntimeError"]] * 3


def test_one_address_serves_a_process_group_and_rpc(own):
    assert own["one address"] == [[peer, None, None, peer, None] for peer in "ba"]


def test_workers_of_a_dynamic_group_come_and_go_and_outlast_rank_0(own):
    _, staying, (name_taken, rank_taken, *returning) = own["dynamic"]
    assert staying == ["finished", "c", None, None]
    assert 'is named "b"' in name_taken
    assert '"b" has rank 7 already' in rank_taken
    assert returning == ["b", 7, {"b": 7, "c": 2}, {"b": 7, "c": 3}, None]


def test_an_all_gather_ends_at_its_timeout_or_at_a_loss(own):
    lost = 'WorkerLost: worker "c", which an all-gather waits for, is gone'
    assert own["gather with a loss"] == [["no error", lost], ["Timeout", lost], "dies"]


def test_install_reaches_submodules_earlier_imports_and_pickles(own):
    assert own["installed"] == [[True] * 7]
    assert own["installed without theirs"] == [True]


def test_a_librarys_processes_form_a_job_beside_the_launchers(own):
    assert own["beside the launcher's job"] == [["b", None], ["a", None]]


def test_every_wait_for_a_killed_worker_raises_worker_lost(own):
    survivor, victim = own["killed"]
    assert victim == "dies"
    assert [said.partition(":")[0] for said in survivor] == ["WorkerLost"] * 5


def test_a_timeout_names_the_programs_function(own):
    names = [said.split('"')[1] for said in own["labels"][0]]
    assert names == ["__main__.block", "__main__.never", "__main__.block", "RRef.block"]


def test_a_shutdown_that_times_out_still_ends_rpc(own):
    said, afterwards = own["shutdown timeout"][0]
    assert said.startswith("Timeout")
    assert afterwards == "raises RuntimeError"


def test_ctrl_c_ends_a_wait_and_not_the_call(own):
    assert own["interrupted"] == [[True, None, None]]


def test_a_future_keeps_neither_its_result_nor_the_frames_of_its_failure(own):
    assert own["forgotten"] == [[True, True, True]]
