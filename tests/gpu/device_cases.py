"""The tests that need a GPU. They use only the standard library, so they can be carried to one.

device_test.py runs them under pytest, and an archive from `./dev test --gpu --pack` runs `main`.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import SkipTest

_PROGRAMS = Path(__file__).with_name("programs")
_TIMEOUT = 240
_SKIPPED = 77

_COUNT_DEVICES = """
import ctypes, sys
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"no CUDA driver: {error}")
count = ctypes.c_int()
if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
    sys.exit(f"no CUDA device: the driver gives status {status:d}")
print(count.value)
"""

# NCCL refuses two ranks on one device of one host, so each poses as a host of its own.
_AS_HOSTS = ("sh", "-c", 'NCCL_HOSTID=rank$RANKWIRE_RANK NCCL_NET=Socket exec "$@"', "sh")


def count_devices():
    """Asks in another process, so that this one never loads the driver."""
    probe = [sys.executable, "-c", _COUNT_DEVICES]
    done = subprocess.run(probe, capture_output=True, text=True, timeout=_TIMEOUT, check=False)
    if done.returncode != 0:
        raise SkipTest(done.stderr.strip())
    return int(done.stdout)


@dataclass
class Machine:
    built: Path  # laid out as bazel-bin
    devices: int
    libraries: list = field(default_factory=list)  # folders to search after LD_LIBRARY_PATH
    python: str = sys.executable

    def run(self, workers, *command, losses=0, replaced=False):
        """Returns the output of a job that must succeed."""
        launcher = [self.built / "python/rankwire/bin/rankwire", "run", "-n", workers]
        if losses:
            launcher += ["--elastic", "--max-restarts", losses if replaced else 0]
        wrapper = _AS_HOSTS if workers > self.devices else ()
        search = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, self.libraries)])
        env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN", **os.environ}
        env.update(LD_LIBRARY_PATH=":".join(search), PYTHONPATH=str(self.built / "python"))
        with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w+b") as log:
            try:
                status = subprocess.call(
                    list(map(str, [*launcher, "--", *wrapper, *command])),
                    env={**env, "XDG_CONFIG_HOME": home},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=_TIMEOUT,
                )
            except subprocess.TimeoutExpired:
                status = f"none after {_TIMEOUT} s"
            output = Path(log.name).read_text(errors="replace")
        if status == _SKIPPED:
            raise SkipTest(re.search(r"skip: (.*)", output)[1])
        assert status == 0, f"{output}exit status: {status}"
        return output

    def complete(self, workers, *command, losses=0):
        """An elastic job succeeds without the workers that fail, so each must say that it ended."""
        output = self.run(workers, *command, losses=losses)
        assert len(re.findall(r"\] complete$", output, re.MULTILINE)) == workers - losses, output

    def scenario(self, workers, name, losses=0):
        self.complete(workers, self.built / "tests/gpu/device_worker", name, losses=losses)


def communicators_are_set_up_for_the_job_and_for_a_subset(machine):
    machine.scenario(3, "set_up")


def one_rank_all_reduces(machine):
    machine.scenario(1, "all_reduce")


def several_ranks_all_reduce(machine):
    machine.scenario(3, "all_reduce")


def a_healthy_communicator_is_renewed(machine):
    machine.scenario(2, "renew")


def a_loss_frees_a_thread_in_a_stream_synchronize_and_the_rest_renew(machine):
    machine.scenario(3, "lose", losses=1)


def a_groups_communicator_outlasts_a_loss_outside_it(machine):
    join = '[ "$RANKWIRE_RANK" = 0 ] || export RANKWIRE_GROUP=trainer; exec "$@"'
    program = (machine.built / "tests/gpu/device_worker", "group")
    machine.complete(3, "sh", "-c", join, "sh", *program, losses=1)


def no_wait_succeeds_on_what_a_stopped_kernel_sent(machine):
    machine.scenario(3, "time_out")


def the_last_receive_outlasts_its_senders_close(machine):
    machine.scenario(2, "close_early")


def device_memory_makes_a_round_trip_in_stream_order(machine):
    machine.scenario(2, "round_trip")


def the_example_goes_on_without_a_rank(machine):
    output = machine.run(3, machine.built / "examples/allreduce", losses=1)
    for rank in (0, 2):
        assert re.search(rf"\[{rank}\] step \d: .*worker1", output), output
        sums = re.findall(rf"\[{rank}\] step (\d): the sum over (\d) workers is (\d+)", output)
        assert sums[-3:] == [("2", "2", "5"), ("3", "2", "7"), ("4", "2", "9")], output
    assert "[1] step 1: the sum over 3 workers is 6" in output, output
    assert output.count(" exited with ") == 0, output


def a_python_communicator_survives_a_loss(machine):
    machine.complete(3, machine.python, _PROGRAMS / "communicator.py", losses=1)


def torch_tensors_arrive_on_the_device_in_stream_order(machine):
    machine.complete(2, machine.python, _PROGRAMS / "cuda_tensors.py", "torch", "calls")


def paddle_tensors_arrive_on_the_device_in_stream_order(machine):
    machine.complete(2, machine.python, _PROGRAMS / "cuda_tensors.py", "paddle", "calls")


def a_torch_snapshot_is_written_into_device_tensors(machine):
    machine.complete(2, machine.python, _PROGRAMS / "cuda_tensors.py", "torch", "snapshots")


def a_paddle_snapshot_is_written_into_device_tensors(machine):
    machine.complete(2, machine.python, _PROGRAMS / "cuda_tensors.py", "paddle", "snapshots")


def a_torch_tensor_arrives_past_busy_streams_with_one_context(machine):
    machine.complete(2, machine.python, _PROGRAMS / "busy_streams.py")


def a_torch_group_survives_a_loss_while_it_connects(machine):
    machine.complete(3, machine.python, _PROGRAMS / "torch_group.py", "connecting", losses=1)


def a_torch_collective_fails_at_a_loss(machine):
    machine.complete(3, machine.python, _PROGRAMS / "torch_group.py", "collective", losses=1)


def a_torch_step_fails_at_a_loss_and_keeps_its_weights(machine):
    machine.complete(3, machine.python, _PROGRAMS / "torch_group.py", "step", losses=1)


def resilient_training_with_kills_ends_with_the_same_weights(machine):
    program = (machine.python, _PROGRAMS / "torch_recovery.py")
    undisturbed = machine.run(2, *program, "undisturbed")
    disturbed = machine.run(2, *program, "kill", losses=2, replaced=True)
    expected, digests = (
        sorted(re.findall(r"(\[\d\]) digest (\w+)", each)) for each in (undisturbed, disturbed)
    )
    assert len(expected) == 2 and digests == expected, undisturbed + disturbed
    assert set(re.findall(r"starts from step (\d+)", disturbed)) == {"0", "4", "9"}, disturbed


IN_C = (
    communicators_are_set_up_for_the_job_and_for_a_subset,
    one_rank_all_reduces,
    several_ranks_all_reduce,
    a_healthy_communicator_is_renewed,
    a_loss_frees_a_thread_in_a_stream_synchronize_and_the_rest_renew,
    a_groups_communicator_outlasts_a_loss_outside_it,
    no_wait_succeeds_on_what_a_stopped_kernel_sent,
    the_last_receive_outlasts_its_senders_close,
    device_memory_makes_a_round_trip_in_stream_order,
    the_example_goes_on_without_a_rank,
)
IN_PYTHON = (a_python_communicator_survives_a_loss,)
WITH_FRAMEWORKS = (
    torch_tensors_arrive_on_the_device_in_stream_order,
    paddle_tensors_arrive_on_the_device_in_stream_order,
    a_torch_snapshot_is_written_into_device_tensors,
    a_paddle_snapshot_is_written_into_device_tensors,
    a_torch_tensor_arrives_past_busy_streams_with_one_context,
    a_torch_group_survives_a_loss_while_it_connects,
    a_torch_collective_fails_at_a_loss,
    a_torch_step_fails_at_a_loss_and_keeps_its_weights,
    resilient_training_with_kills_ends_with_the_same_weights,
)


def _nccl_of_pytorch():
    """PyTorch's wheels take it from the package nvidia.nccl. Other builds use the system's."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    return [Path(folder, "lib") for folder in spec.submodule_search_locations] if spec else []


def main(built, pattern=""):
    totals = dict.fromkeys(("passed", "failed", "skipped"), 0)
    cases = [case for case in IN_C + IN_PYTHON + WITH_FRAMEWORKS if pattern in case.__name__]
    if not cases:
        return f"no test matches {pattern!r}"
    for case in cases:
        outcome, detail = "passed", ""
        try:
            case(Machine(Path(built), count_devices(), _nccl_of_pytorch()))
        except SkipTest as reason:
            outcome, detail = "skipped", f": {reason}"
        except AssertionError as failure:
            outcome, detail = "failed", f"\n{failure}"
        totals[outcome] += 1
        print(f"{outcome.upper()} {case.__name__}{detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.items()))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
