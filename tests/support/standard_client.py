"""A stock grpcio client, whose messages come from the descriptors that the build made."""

import contextlib
import functools
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support.command import WAIT_LIMIT, binary, succeed

COORDINATOR_NAME = "coordinator.test"


def issue_named(cluster):
    """Gives the coordinator's certificate a name for a stock client to verify."""
    flags = ["--ca", cluster.ca, "--role", "coordinator", "--host", COORDINATOR_NAME]
    succeed("certs", "issue", *flags, "--out", cluster.folder / "certs-coordinator-None-None")


def start(cluster, *args, **options):
    issue_named(cluster)
    return cluster.start(*args, **options)


@functools.cache
def methods():
    """Every method of every .proto file, by its path."""
    encoded = Path(binary("proto/descriptors.binpb")).read_bytes()
    pool = descriptor_pool.DescriptorPool()
    files = [
        pool.AddSerializedFile(file.SerializeToString())
        for file in descriptor_pb2.FileDescriptorSet.FromString(encoded).file
    ]
    return {
        f"/{service.full_name}/{method.name}": method
        for file in files
        for service in file.services_by_name.values()
        for method in service.methods
    }


def connect(address, name, ca, certs, *options):
    """A channel to the server of this DNS name. It shows no certificate if `certs` is None."""
    files = [ca / "ca.crt", *([certs / "tls.key", certs / "tls.crt"] if certs else [])]
    return grpc.secure_channel(
        address,
        grpc.ssl_channel_credentials(*(file.read_bytes() for file in files)),
        [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0), *options],
    )


def stream(channel, path, requests, **options):
    """The responses to a call of any kind. Each request is its bytes, or a dict of its fields."""
    method = methods()[path]
    request = message_factory.GetMessageClass(method.input_type)
    call = channel.stream_stream(
        path,
        lambda each: each if isinstance(each, bytes) else request(**each).SerializeToString(),
        message_factory.GetMessageClass(method.output_type).FromString,
    )
    return call(iter(requests), timeout=WAIT_LIMIT, **options)


def outcome(channel, path, *requests, **options):
    """The name of the call's status, its details, and the responses."""
    call, responses = stream(channel, path, requests, **options), []
    with contextlib.suppress(grpc.RpcError):
        responses.extend(call)
    return call.code().name, call.details(), responses
