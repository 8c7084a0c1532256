"""Calls a worker's function with grpcio. build.sh generates the stubs."""

import os
import sys
from pathlib import Path

import grpc
from proto.coordinator_pb2 import StatusRequest
from proto.coordinator_pb2_grpc import CoordinatorStub
from proto.rpc_pb2 import RpcRequest
from proto.rpc_pb2_grpc import RpcBaseServiceStub

TIMEOUT = 30


def connect(address: str, certs: Path, name: str | None) -> grpc.Channel:
    """The server's certificate must have `name`, or with none, the address's host."""
    files = ((certs / file).read_bytes() for file in ("ca.crt", "tls.key", "tls.crt"))
    options = [("grpc.ssl_target_name_override", name)] if name else []
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def call(coordinator: str, certs: Path, name: str, function: str, json: str) -> str:
    with connect(coordinator, certs, os.environ.get("COORDINATOR_NAME")) as channel:
        # An empty request asks for the job that the certificate is for.
        job = CoordinatorStub(channel).GetStatus(StatusRequest(), timeout=TIMEOUT)
    worker = next((row.worker for row in job.workers if row.worker.name == name), None)
    if worker is None:
        sys.exit(f"no worker named {name} has joined")

    host = f"[{worker.ip}]" if ":" in worker.ip else worker.ip
    with connect(f"{host}:{worker.port}", certs, f"{job.job}.{job.tenant}.rankwire") as channel:
        request = RpcRequest(function=function, message=json.encode())
        reply = RpcBaseServiceStub(channel).InvokeRpc(request, timeout=TIMEOUT)
    return str(reply.message, "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit("usage: call.py COORDINATOR CERTS WORKER FUNCTION JSON")
    try:
        print(call(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]))
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
