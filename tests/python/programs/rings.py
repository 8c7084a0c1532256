"""Exchanges of NCCL ids, and of ids of other libraries."""

import ctypes
import re
import socket
from pathlib import Path

from scenario import RANK, main, raises

import rankwire
from rankwire import nccl


def real_ids():
    rankwire.init()
    first, again = nccl.unique_ids(count=2), nccl.unique_ids(count=2)
    assert [(type(each), len(each)) for each in first] == [(bytes, 128)] * 2
    assert len({*first, *again}) == 4
    assert rankwire.all_gather(first) == [first] * 3
    part = nccl.unique_ids(7, ranks=[2, 1], root=1) if RANK else None
    assert rankwire.all_gather(part)[1] == rankwire.all_gather(part)[2] != first[:1]
    rankwire.shutdown()


def other_ids():
    with raises(rankwire.Error, "not initialized"):
        nccl.unique_ids()
    rankwire.init()
    ids = [b"", b"x" * 100_000, bytearray(b"short")]
    assert nccl.share_ids(ids if RANK == 1 else None, root=1) == ids
    assert nccl.share_ids([bytes([RANK])], ranks=range(1, -1, -1)) == [b"\1"]
    if RANK == 1:
        with raises(rankwire.Timeout, "") as caught:
            nccl.share_ids(None, 9, timeout=0.05)
        assert caught.exception.ranks == (0,)
    for ranks in [[], [RANK, RANK], [RANK, 2], [1 - RANK]]:
        with raises(rankwire.Error, "ring") as caught:
            nccl.share_ids([b"id"], ranks=ranks)
        assert caught.exception.code == "INVALID_ARGUMENT"
    with raises(TypeError, "bytes-like"):
        nccl.share_ids(["text"])
    with raises(ValueError, "the root is -1"):
        nccl.share_ids([b"id"], root=-1)
    with raises(ValueError, "the count is 0"):
        nccl.unique_ids(count=0)
    rankwire.shutdown()


def only_nccl(expected, preloaded=None):
    if preloaded is not None:
        ctypes.CDLL(preloaded)
    rankwire.init()
    nccl.unique_ids()
    mapped = set(re.findall(r"/.*libnccl\.so.*", Path("/proc/self/maps").read_text()))
    assert mapped == {str(Path(expected).resolve())}, mapped
    rankwire.shutdown()


def named_interface(address):
    """An id holds the address at which NCCL listens."""
    rankwire.init(ifname="lo")
    if address:
        assert socket.inet_aton(address) in nccl.unique_ids()[0]
    else:
        with raises(rankwire.Error, "check NCCL_SOCKET_IFNAME"):
            nccl.unique_ids()
    rankwire.shutdown()


def no_nccl(missing):
    rankwire.init()
    for use in [nccl.unique_ids, nccl.Communicator]:
        with raises(rankwire.ConfigError, missing):
            use()
    rankwire.shutdown()


def no_gpu(missing):
    rankwire.init()
    with raises(rankwire.ConfigError, missing):
        nccl.Communicator()
    assert len(nccl.unique_ids()) == 1
    rankwire.shutdown()


if __name__ == "__main__":
    main()
