"""Functions that are called by name from outside the job, and who may send a pickle."""

import json
import pickle
import queue
import struct

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from support.command import WAIT_LIMIT, rankwire, succeed


class MakesFolder:
    """Unpickling it leaves a trace."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


def field_one(payload):
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return b"\x0a" + length + bytes([size]) + payload


def connect(address, certs):
    files = [certs / name for name in ["ca.crt", "tls.key", "tls.crt"]]
    credentials = grpc.ssl_channel_credentials(*(f.read_bytes() for f in files if f.exists()))
    options = [
        ("grpc.ssl_target_name_override", "default.default.rankwire"),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.secure_channel(address, credentials, options)


def exchange(address, certs, function, payload, size=None, features=b"\x50\x01"):
    """Calls on the fast path, under the name of a member, and returns the status's name.

    With `size` it only announces a payload.
    """
    name = function.encode()
    envelope = struct.pack("<QII", 0, 1, 1) + name + struct.pack("<Q", size or len(payload))
    frame = struct.pack("<BBBxIQ", 1, 0, len(name), len(envelope), 1) + envelope + payload
    hello = b"\x1a\x07worker1" + features  # By default, those that a job's workers must share.
    outbox = queue.SimpleQueue()
    with connect(address, certs) as channel:
        call = channel.stream_stream("/rankwire.v1.Peer/Exchange")(
            iter(outbox.get, None), WAIT_LIMIT, [("rankwire-hello-bin", hello)]
        )
        try:
            frames = BytesValue.FromString(next(call)).value
            outbox.put(field_one(frame))
            while frames[0] != 2:  # The features and the credit, of 16 bytes each, precede a reply.
                frames = frames[16:] or BytesValue.FromString(next(call)).value
        except grpc.RpcError as failure:
            return failure.code().name
        finally:
            outbox.put(None)
    return next(code.name for code in grpc.StatusCode if code.value[0] == frames[1])


def invoke(address, certs, function, payload):
    with connect(address, certs) as channel:
        method = channel.unary_unary("/paddle.distributed.RpcBaseService/InvokeRpc")
        metadata = [("rankwire-function", function)]
        return method(field_one(payload), timeout=WAIT_LIMIT, metadata=metadata)


def refusal(*args):
    with pytest.raises(grpc.RpcError) as caught:
        invoke(*args)
    return caught.value.code().name, caught.value.details()


def issue(folder, role, job="default", tenant="default"):
    certs = folder / f"{role}-{job}-{tenant}"
    succeed("certs", "issue", "--role", role, "--tenant", tenant, "--job", job, "--out", certs)
    return certs


@pytest.fixture
def served(start):
    """A worker's own address, and its coordinator's."""
    worker, _ = workers = start("named.serve", 2)
    yield worker.await_line("serving at").split()
    worker.process.stdin.close()
    for each in workers:
        assert "scenario complete" in each.finish()


def test_the_command_calls_with_json_and_raw_bytes(served):
    def call(*args, **options):
        return rankwire("call", "--coordinator", served[1], "worker0", *args, **options)

    assert call("add", "[2, 3]").stdout == "5"
    assert call("add", '\ufeff{"a": "x", "b": "y"}\r\n').stdout == '"xy"'
    assert call("later.double", "[4]").stdout == "8"
    assert json.loads(call("caller").stdout) == [None, "client", "default"]
    assert call("reverse", "-", input=b"\x00\xff\n", text=False).stdout == b"\n\xff\x00"
    failed = call("add", '[1, "x"]')
    assert failed.returncode == 1
    assert "TypeError: unsupported operand" in failed.stderr


def test_a_stock_client_calls_with_json_and_raw_bytes(served, tmp_path):
    client = served[0], issue(tmp_path, "client")
    for function, payload, code, reason in [
        ("add", b"[1,", "INVALID_ARGUMENT", "Expecting value"),
        ("add", b"\xff\xff\xff", "INVALID_ARGUMENT", "decode"),
        ("add", b"7", "INVALID_ARGUMENT", "JSON array"),
        ("add", b"[" * 100_000, "INVALID_ARGUMENT", "does not suit"),
        ("add", b"[1]", "INVALID_ARGUMENT", "'b'"),
        ("add", b"[1, null]", "UNKNOWN", "TypeError"),
        ("not_json", b"", "UNKNOWN", "must return what JSON can hold"),
        ("not_bytes", b"", "UNKNOWN", "must return bytes"),
        ("absent", b"", "NOT_FOUND", "absent"),
    ]:
        status, details = refusal(*client, function, payload)
        assert status == code, details
        assert reason in details
    assert invoke(*client, "add", b'{"a": [1], "b": [2]}') == field_one(b"[1, 2]")
    data = bytes(range(256)) * 1000
    assert invoke(*client, "reverse", data) == field_one(data[::-1])


def test_a_pickle_from_outside_the_job_is_refused_unread(served, tmp_path):
    trace = tmp_path / "trace"
    payload = pickle.dumps(MakesFolder(trace))
    client, member = issue(tmp_path, "client"), issue(tmp_path, "worker")
    nobody = tmp_path / "nobody"
    nobody.mkdir()
    (nobody / "ca.crt").symlink_to(client / "ca.crt")
    others = [issue(tmp_path, "worker", job="other"), issue(tmp_path, "worker", tenant="other")]
    for certs in [client, *others, nobody]:
        expected = "UNAVAILABLE" if certs == nobody else "PERMISSION_DENIED"
        assert refusal(served[0], certs, "rankwire.python", payload)[0] == expected
        assert exchange(served[0], certs, "rankwire.python", payload) == expected
    assert exchange(served[0], client, "rankwire.python", b"", size=1 << 20) == "PERMISSION_DENIED"
    # A unary call comes from no member, whatever its certificate.
    assert "own workers" in refusal(served[0], member, "rankwire.python", payload)[1]
    command = ["call", "--coordinator", served[1], "worker0", "rankwire.python", "-"]
    assert b"only the job's workers" in rankwire(*command, input=payload, text=False).stderr
    # A worker of the first release pickles differently.
    old = exchange(served[0], member, "rankwire.python", payload, features=b"")
    assert old == "FAILED_PRECONDITION"
    assert not trace.exists()
    exchange(served[0], member, "rankwire.python", payload)
    assert trace.exists()


def test_a_function_for_workers_refuses_clients(served, tmp_path):
    code, details = refusal(served[0], issue(tmp_path, "client"), "internal", b"")
    assert code == "PERMISSION_DENIED"
    assert 'only the job\'s workers may call "internal"' in details
    assert invoke(served[0], issue(tmp_path, "worker"), "internal", b"") == field_one(b"7")


def test_allow_pickle_false_unpickles_nothing(run, tmp_path, transport):
    run("named.no_pickles", 2, tmp_path / "trace")
