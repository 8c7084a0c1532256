"""A stock grpcio client, which knows only the one-field contract, calls a real job."""

import contextlib
import importlib
import random
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from grpc_tools import protoc
from support.command import WAIT_LIMIT, Launch, await_addresses, serving, succeed, wait_until

CONTRACT = """
syntax = "proto2";
package paddle.distributed;
message RpcRequest { required string message = 1; }
message RpcResponse { required string message = 1; }
service RpcBaseService {
  rpc Send(RpcRequest) returns (RpcResponse);
  rpc InvokeRpc(RpcRequest) returns (RpcResponse);
}
"""
CLIENT_LIMIT = 8 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stock")


@pytest.fixture(scope="module")
def generated(folder):
    (folder / "one_field.proto").write_text(CONTRACT)
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["protoc", f"-I{folder}", *outputs, "one_field.proto"]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return SimpleNamespace(
            request=importlib.import_module("one_field_pb2").RpcRequest,
            stub=importlib.import_module("one_field_pb2_grpc").RpcBaseServiceStub,
        )


def issue(folder, role, tenant="vision", job="train", ca="ca"):
    if not (folder / ca).exists():
        succeed("certs", "init", folder / ca)
    out = folder / f"{ca}-{tenant}-{job}-{role}"
    scope = ["--role", role, "--tenant", tenant, "--job", job]
    succeed("certs", "issue", "--ca", folder / ca, *scope, "--out", out)
    return out


@pytest.fixture(scope="module")
def addresses(folder):
    """Only rank 0 has a default handler."""
    program = serving(f"set max_client_payload={CLIENT_LIMIT}", "create", "on 0 default-handler")
    job = Launch(folder / "launch", ["-n", 2, "--certs", issue(folder, "worker"), *program])
    try:
        yield await_addresses(job, 2)
        assert job.finish() == 0, job.output + job.log
    finally:
        job.kill()


@pytest.fixture(scope="module")
def connect(folder, addresses):
    """Opens a channel that trusts the job's authority, and shows the certificate in `certs`."""
    with contextlib.ExitStack() as channels:

        def open_channel(certs, rank=0):
            files = [certs / "tls.key", certs / "tls.crt"] if certs else []
            credentials = grpc.ssl_channel_credentials(
                *(file.read_bytes() for file in [folder / "ca/ca.crt", *files])
            )
            options = [
                ("grpc.ssl_target_name_override", "train.vision.rankwire"),
                ("grpc.max_receive_message_length", -1),
                ("grpc.enable_http_proxy", 0),
            ]
            channel = grpc.secure_channel(addresses[rank], credentials, options)
            return channels.enter_context(channel)

        yield open_channel


@pytest.fixture(scope="module")
def channel(folder, connect):
    return connect(issue(folder, "client"))


@pytest.fixture(scope="module")
def invoke(generated, channel):
    def call(function, message="", over=channel, timeout=WAIT_LIMIT):
        metadata = [("rankwire-function", function)] if function else []
        request = generated.request(message=message)
        return generated.stub(over).InvokeRpc(request, timeout=timeout, metadata=metadata).message

    return call


def failure(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value


def field_one(payload):
    """A request or a response, encoded here because Python's strings cannot hold any bytes."""
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return b"\x0a" + length + bytes([size]) + payload


def raw(channel, method, message, function="echo", **options):
    call = channel.unary_unary(f"/paddle.distributed.RpcBaseService/{method}")
    return call(message, timeout=WAIT_LIMIT, metadata=[("rankwire-function", function)], **options)


def traffic(address):
    """The bytes sent and received on this process's connections to `address`, by TCP_INFO."""
    sent = received = 0
    for descriptor in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(descriptor.name), socket.AF_INET6, socket.SOCK_STREAM) as connection,
        ):
            if connection.getpeername()[1:2] == (int(address.rpartition(":")[2]),):
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                acknowledged, arrived = struct.unpack_from("QQ", info, 120)
                sent, received = sent + acknowledged, received + arrived
    return sent, received


@pytest.mark.parametrize("message", ["", "héllo"])
def test_send_echoes(generated, channel, message):
    response = generated.stub(channel).Send(generated.request(message=message), timeout=WAIT_LIMIT)
    assert response.HasField("message")
    assert response.message == message


def test_the_metadata_names_the_function(invoke):
    assert invoke("whoami") == "worker0"
    assert invoke("echo", "text") == "text"
    assert invoke("caller") == "vision/train/client/-"


def test_a_call_without_a_name_goes_to_the_default_handler_if_there_is_one(folder, connect, invoke):
    assert invoke(None, "this") == "default got this"
    refused = failure(invoke, None, over=connect(issue(folder, "client"), rank=1))
    assert "rankwire-function" in refused.details()


def test_an_unknown_function_is_named(invoke):
    refused = failure(invoke, "nothing")
    assert refused.code() == grpc.StatusCode.NOT_FOUND
    assert "nothing" in refused.details()


def test_a_handlers_failure_arrives_as_a_standard_status(invoke):
    codes = {code.value[0]: code for code in grpc.StatusCode if code != grpc.StatusCode.OK}
    for number, code in {**codes, 100: grpc.StatusCode.UNAVAILABLE}.items():
        refused = failure(invoke, "fail", str(number))
        assert refused.code() == code
        assert "asked to fail" in refused.details()


def test_the_handler_sees_the_deadline_and_its_passing(invoke):
    assert 1000 - WAIT_LIMIT < float(invoke("time_left", timeout=1000)) < 1100
    assert failure(invoke, "hold", timeout=0.2).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: invoke("held") == "0")


def test_the_handler_sees_a_cancellation(generated, channel, invoke):
    future = generated.stub(channel).InvokeRpc.future(
        generated.request(message=""), metadata=[("rankwire-function", "hold")]
    )
    wait_until(lambda: invoke("held") == "1")
    future.cancel()
    assert future.code() == grpc.StatusCode.CANCELLED
    wait_until(lambda: invoke("held") == "0")


@pytest.mark.parametrize("method", ["Send", "InvokeRpc"])
@pytest.mark.parametrize("size", [300, CLIENT_LIMIT])
def test_any_bytes_arrive_whole_past_grpcs_default_limit(channel, method, size):
    message = field_one(random.Random(size).randbytes(size))
    assert raw(channel, method, message) == message


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_request_may_be_compressed_and_its_reply_is_not(channel, addresses, compression):
    message = field_one(b"pattern " * (1 << 17))
    sent_before, received_before = traffic(addresses[0])
    assert raw(channel, "InvokeRpc", message, compression=compression) == message
    sent, received = traffic(addresses[0])
    assert 0 < sent - sent_before < len(message) / 10
    assert received - received_before > len(message)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_the_limit_is_on_a_requests_size_after_inflating(channel, compression):
    message = field_one(bytes(2 * CLIENT_LIMIT))
    refused = failure(raw, channel, "InvokeRpc", message, compression=compression)
    assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_bad_requests_are_refused_and_the_worker_goes_on(channel, invoke):
    oversized = failure(raw, channel, "InvokeRpc", field_one(bytes(CLIENT_LIMIT + 1)))
    assert oversized.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    cut_short = failure(raw, channel, "InvokeRpc", b"\x0a\x7fshort")
    assert cut_short.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert failure(raw, channel, "Absent", b"").code() == grpc.StatusCode.UNIMPLEMENTED
    assert invoke("whoami") == "worker0"


def test_without_a_trusted_certificate_there_is_no_connection(folder, connect, addresses, invoke):
    with grpc.insecure_channel(addresses[0], [("grpc.enable_http_proxy", 0)]) as plain:
        for stranger in (plain, connect(None), connect(issue(folder, "client", ca="other-ca"))):
            assert failure(invoke, "whoami", over=stranger).code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    "identity",
    [
        ("client", "vision", "evaluate"),
        ("worker", "speech", "train"),
        ("observer", "vision", "train"),
    ],
)
@pytest.mark.parametrize("method", ["Send", "InvokeRpc"])
def test_another_job_tenant_or_role_is_refused(folder, connect, identity, method):
    refused = failure(raw, connect(issue(folder, *identity)), method, field_one(b"text"))
    assert refused.code() == grpc.StatusCode.PERMISSION_DENIED
