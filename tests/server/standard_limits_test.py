"""What gRPC does with a request past a port's limit, before Rankwire sees any of it."""

import re
from pathlib import Path

import grpc
import pytest
from support.standard_client import COORDINATOR_NAME, connect, outcome, start

# Gzip makes this less than the coordinator's limit of 128 KiB.
SIZE = 100 << 20


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


@pytest.mark.parametrize("compression", ["NoCompression", "Gzip"])
@pytest.mark.parametrize("port", ["worker", "coordinator"])
def test_a_request_past_the_limit_is_neither_buffered_nor_inflated(cluster, port, compression):
    server, place = start(cluster).coordinator, (cluster.address, COORDINATOR_NAME)
    path = "/rankwire.v1.Coordinator/GetStatus"
    if port == "worker":
        (server,) = cluster.job("vision", "train", 1, "set max_client_payload=1048576")
        place = server.do("address"), "train.vision.rankwire"
        path = "/paddle.distributed.RpcBaseService/InvokeRpc"
    with connect(*place, cluster.ca, cluster.certs("client", "vision", "train")) as channel:
        before = peak_memory(server)
        code, details, _ = outcome(
            channel, path, bytes(SIZE), compression=grpc.Compression[compression]
        )
    assert code == "RESOURCE_EXHAUSTED"
    assert ("Decompressed" in details) == (compression == "Gzip")
    assert peak_memory(server) - before < SIZE / 2
