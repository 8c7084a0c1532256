"""Communicators over the doubles of NCCL and the CUDA driver."""

import atexit
import os
import signal
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

from device import FLOAT, IN_PROGRESS, SUM, Device, get, made_and_freed, nccl, put

# Registered before Rankwire's, so that it runs after them.
atexit.register(lambda: print("{} made, {} freed".format(*made_and_freed())))

from interrupts import interrupted  # noqa: E402
from scenario import RANK, die, main, raises, wait_until  # noqa: E402

import rankwire  # noqa: E402
from rankwire.nccl import Communicator, unique_ids  # noqa: E402


def start_sum(comm, value):
    device, values = Device(comm.device), put(struct.pack("2f", value, -value))
    with comm.handle() as pointer:
        stream = c_void_p(device.cuda_stream)
        result = nccl.ncclAllReduce(
            values, values, c_size_t(2), FLOAT, SUM, c_void_p(pointer), stream
        )
        assert result in (0, IN_PROGRESS)
    return device, values


def total(comm, value):
    device, values = start_sum(comm, value)
    comm.wait(device)
    first, second = struct.unpack("2f", get(values, 8))
    assert second == -first
    return first


def sums():
    rankwire.init(local_rank=RANK, cuda_device=1 if RANK == 2 else None)
    with Communicator() as comm:
        assert (comm.rank, comm.size, comm.device) == (RANK, 3, [0, 1, 1][RANK])
        with raises(KeyError, "mine"), comm.handle():
            raise KeyError("mine")
        assert total(comm, 10**RANK) == 111
        comm.wait()
        comm.check()
        with raises(TypeError, "cuda_stream"):
            comm.wait("default")
        rankwire.barrier()
    for use in [comm.check, comm.wait, comm.renew, comm.handle().__enter__]:
        with raises(rankwire.Error, "is closed"):
            use()
    comm.close()
    if RANK != 1:
        with Communicator(1, ranks=[2, 0], root=0, device=0) as pair:
            assert (pair.rank, pair.size, pair.device) == (1 - RANK // 2, 2, 0)
            assert total(pair, 10**RANK) == 101
    with raises(rankwire.ConfigError, "no CUDA device 2"):
        Communicator(ranks=[RANK], device=2)
    made, freed = made_and_freed()
    assert made == freed > 0
    rankwire.shutdown()


def kill():
    rankwire.init()
    comm = Communicator()
    if RANK == 1:
        rankwire.store().wait(["started 0", "started 2"])
        die()
    device, _ = start_sum(comm, 1)
    rankwire.store().set(f"started {RANK}", "")
    for use in [lambda: comm.wait(device.cuda_stream), comm.check, comm.handle().__enter__]:
        with raises(rankwire.WorkerLost, "worker1") as caught:
            use()
        assert caught.exception.ranks == (1,)
    rankwire.regroup()
    comm.renew()
    assert (comm.rank, comm.size) == (RANK // 2, 2)
    assert total(comm, 10**RANK) == 101
    rankwire.shutdown()


def is_broken(comm):
    try:
        comm.check()
    except rankwire.Error:
        return True
    return False


def timeout():
    rankwire.init()
    comm = Communicator()
    rankwire.barrier()
    if RANK == 0:
        with raises(rankwire.Timeout, ""):
            comm.wait(start_sum(comm, 1)[0], timeout=0.05)
    wait_until(lambda: is_broken(comm))
    comm.renew()
    assert total(comm, 10**RANK) == 11
    rankwire.shutdown()


def waits():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rankwire.init()
    comm = Communicator()
    rankwire.barrier()
    if RANK == 0:
        interrupted("unique_ids", lambda: unique_ids(1, root=1))
        interrupted("Communicator", lambda: Communicator(2))
        device, _ = start_sum(comm, 1)
        interrupted("comm.wait", lambda: comm.wait(device))
        assert is_broken(comm)
        interrupted("comm.renew", comm.renew)
    rankwire.shutdown()


def close_while_waiting():
    rankwire.init()
    comm = Communicator()
    rankwire.barrier()
    if RANK == 0:
        device, _ = start_sum(comm, 1)
        block_only()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(comm.wait, device)
            wait_until(is_anyone_waiting)
            comm.close()
            assert made_and_freed() == (1, 1)
            with raises(rankwire.Error, "closed during this wait"):
                waiting.result()
    rankwire.shutdown()


def block_only():
    """From now on, a thread that is seen in `wait` has let go of the GIL by blocking."""
    sys.setswitchinterval(3600)


def is_anyone_waiting():
    frames = sys._current_frames().values()
    return any(frame.f_code is Communicator.wait.__code__ for frame in frames)


def exit_while_waiting():
    rankwire.init()
    comm = Communicator()
    if RANK == 0:
        rankwire.store().set("ready", "")
        wait_until(lambda: is_broken(comm))
        return
    rankwire.store().wait("ready")
    device, _ = start_sum(comm, 1)
    block_only()
    threading.Thread(target=comm.wait, args=(device,), daemon=True).start()
    wait_until(is_anyone_waiting)


def close_while_lent():
    rankwire.init()
    comm = Communicator()
    with comm.handle():
        for use in [comm.renew, comm.wait, comm.handle().__enter__]:
            with raises(rankwire.Error, "release (it|the communicator)"):
                use()
        comm.close()
        assert made_and_freed() == (1, 0)
    assert made_and_freed() == (1, 1)
    rankwire.shutdown()


def left_open(how):
    rankwire.init()
    kept = Communicator()
    Communicator(1)
    if how != "exit":
        getattr(rankwire, how)()
        assert made_and_freed() == (2, 2)
        with raises(rankwire.Error, "is closed"):
            kept.check()


def fork():
    rankwire.init()
    comm = Communicator()
    child = os.fork()
    if child == 0:
        with raises(rankwire.Error, "fork"), comm:
            comm.check()
        assert made_and_freed() == (1, 0)
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert total(comm, 3) == 3
    rankwire.shutdown()


if __name__ == "__main__":
    main()
