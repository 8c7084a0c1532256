"""Runs the scenario that the argument names in three workers, on the double of the NCCL backend."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch_nccl_double as double
from reporting import report
from torch.distributed import distributed_c10d as c10d

import rankwire
import rankwire.torch

VICTIM = 1
ADDRESS = "127.0.0.1:7000"


def failure(call, *args):
    try:
        call(*args)
    except RuntimeError as error:
        return type(error).__name__ if not isinstance(error, rankwire.WorkerLost) else error.ranks
    return "no error"


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def start():
    rankwire.torch.init_process_group("double")


def total():
    ones = torch.ones(1)
    dist.all_reduce(ones)
    return int(ones)


def go_on():
    rankwire.regroup()
    double.backends.clear()
    start()
    return total()


def die_when(condition):
    wait_until(condition)
    os.kill(os.getpid(), signal.SIGKILL)


def lost_while_connecting(rank):
    if rank == VICTIM:
        die_when(lambda: len(list(Path().glob("group-3-0/*"))) == 2)
    return [failure(start), go_on()]


def lost_while_connecting_a_subgroup(rank):
    start()
    if rank == VICTIM:
        die_when(lambda: len(list(Path().glob("group-3-1/*"))) == 2)
    return [failure(dist.new_group), go_on()]


def lose_during(rank, step):
    """The victim's calls all return, and it dies while the others' kernels are waiting for it."""
    rankwire.barrier()
    if rank == VICTIM:
        step()
        die_when(lambda: len(list(Path().glob("waiting-*"))) == 2)
    double.stall()
    record = double._record_event
    double._record_event = lambda: Path(f"waiting-{rank}").touch() or record()
    error = failure(step)
    Path(f"waiting-{rank}").touch()
    wait_until(double.is_aborted)
    return [error, go_on()]


def collective(rank):
    start()
    return lose_during(rank, total)


def asynchronous_collective(rank):
    start()
    group = dist.new_group()
    return lose_during(
        rank, lambda: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    )


def backward(rank):
    start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    return lose_during(rank, loss.backward)


def optimizer_step(rank):
    """With the variable, nothing waits before the step. The weights must stay as they were."""
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "0"
    start()
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)

    def step():
        weight.grad = torch.tensor([float(total())])
        optimizer.step()

    outcome = lose_during(rank, step)
    assert weight.grad.item() == 3 and weight.item() == 0
    return outcome


def timeout(rank):
    """Nobody is lost. Only rank 2's watchdog detects it, and rank 1 is blocked in the driver."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As torchrun sets it.
    start()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    rankwire.barrier()
    double.stall()
    if rank == 2:
        double.backends[0].time_out()
    if rank == 1:
        wait_until(double.is_aborted)
    error = failure(work.wait)
    wait_until(double.is_aborted)
    for each in Path().glob(f"group-3-0/{rank}"):
        each.unlink()
    return [error, go_on()]


def stale_group(rank):
    start()
    rankwire.regroup()
    return failure(total)


def sgd():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    return weight, torch.optim.SGD([weight], lr=1)


def aborted_work(rank):
    """Nothing looks at the collective until its generation is over."""
    start()
    weight, optimizer = sgd()
    work = dist.all_reduce(weight.grad, async_op=True)
    wait_until(work.is_completed)
    rankwire.barrier()
    double.stall()
    if rank == VICTIM:
        die_when(lambda: len(list(Path().glob("waiting-*"))) == 2)
    Path(f"waiting-{rank}").touch()
    wait_until(double.is_aborted)
    errors = []
    for ending in (rankwire.regroup, start, rankwire.shutdown):
        double.backends.clear()
        ending()
        errors += [failure(work.wait), failure(optimizer.step)]
    optimizer.zero_grad(set_to_none=False)
    weight.sum().backward()
    optimizer.step()
    return [errors, weight.item()]


def confirmed_work(rank):
    start()
    weight, optimizer = sgd()
    work = dist.all_reduce(weight.grad, async_op=True)
    work.wait()
    for ending in (rankwire.regroup, start, rankwire.shutdown):
        ending()
        work.wait()
        optimizer.step()
    return weight.item()


def after_shutdown(rank):
    """A kernel is still stuck then, and its timeout must end the wait for it in the driver."""
    start()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    double.stall()
    rankwire.shutdown()
    errors = [failure(work.wait), failure(total)]
    double.backends[0].time_out()
    wait_until(double.is_aborted)
    return errors


def error_handling(rank):
    """Gives the modes of our group, of the environment, and of a group on another store."""
    if rank > 0:
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = str(rank)
    start()
    other = double.ProcessGroupNCCL(dist.FileStore("store", 3), rank, 3, dist.default_pg_timeout)
    return [double.backends[0].mode, os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"), other.mode]


def lose_the_coordinator(rank):
    start()
    rankwire.barrier()
    Path(f"ready-{rank}").touch()
    wait_until(lambda: failure(rankwire.store().check, "key") != "no error")


def meet(name, rank):
    Path(f"{name}-{rank}").touch()
    wait_until(lambda: len(list(Path().glob(f"{name}-*"))) == 3)


def without_a_coordinator(rank):
    """Training goes on, until rank 2 has a timeout of which the others must hear."""
    lose_the_coordinator(rank)
    good = total()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    wait_until(work.is_completed)
    meet("issued", rank)
    double.stall()
    if rank == 2:
        double.backends[0].time_out()
    wait_until(double.is_aborted)
    error = failure(work.wait)
    meet("done", rank)
    return [good, error]


def shut_out(rank):
    """The victim freezes, and wakes with no coordinator once the others have aborted."""
    start()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    wait_until(work.is_completed)
    victim = rankwire.all_gather(os.getpid())[VICTIM]
    double.stall()
    if rank == VICTIM:
        os.kill(victim, signal.SIGSTOP)
    wait_until(double.is_aborted)
    if rank == 0:
        os.kill(victim, signal.SIGCONT)
    error = failure(work.wait)
    meet("done", rank)
    return error != "no error"


def interface(rank):
    if rank == 2:
        os.environ["NCCL_SOCKET_IFNAME"] = "mine"
    start()
    return double.backends[0].interface


def device(rank):
    """Gives PyTorch's own choice of a device, in a job that sets no LOCAL_RANK."""
    torch.cuda.device_count = lambda: 3
    chosen = []

    def create(options, more):
        chosen.append(c10d._nccl2_device(options).index)
        options.process_group.bound_device_id = None
        return double._create(options, more)

    dist.Backend.register_backend("double", create, extended_api=True, devices=["cpu"])
    start()
    rankwire.barrier()
    if rank == VICTIM:
        die_when(lambda: True)
    go_on()
    return chosen


WITH_THEIR_OWN_END = (aborted_work, confirmed_work, after_shutdown, without_a_coordinator, shut_out)


def work(scenario, rank):
    torch.set_num_threads(1)
    double.install()
    named = {"ifname": "lo"} if scenario is interface and rank > 0 else {}
    role = "coordinator" if scenario is without_a_coordinator else "master"
    rankwire.init(rank=rank, world_size=3, **{role: ADDRESS}, **named)
    report(rank, scenario(rank))
    if scenario not in WITH_THEIR_OWN_END:
        rankwire.shutdown()


if sys.argv[1] == "without_a_coordinator":
    os.environ["RANKWIRE_SECRET"] = os.urandom(32).hex()
    coordinator = subprocess.Popen([sys.argv[2], "coordinator", "--listen", ADDRESS])
fork = multiprocessing.get_context("fork").Process
workers = [fork(target=work, args=(globals()[sys.argv[1]], rank)) for rank in range(3)]
for each in workers:
    each.start()
if sys.argv[1] == "without_a_coordinator":
    wait_until(lambda: len(list(Path().glob("ready-*"))) == 3)
    coordinator.kill()
for each in workers:
    each.join()
sys.exit(any(each.exitcode not in (0, -signal.SIGKILL) for each in workers))
