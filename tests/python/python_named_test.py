"""Functions that are called by name from outside the job, and who may send a pickle."""

import json
import pickle

import grpc
import pytest
from support.command import PATIENCE, rankwire, succeed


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


def invoke(address, certs, function, payload):
    files = [(certs / name).read_bytes() for name in ["ca.crt", "tls.key", "tls.crt"]]
    options = [
        ("grpc.ssl_target_name_override", "default.default.rankwire"),
        ("grpc.enable_http_proxy", 0),
    ]
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options) as channel:
        method = channel.unary_unary("/paddle.distributed.RpcBaseService/InvokeRpc")
        metadata = [("rankwire-function", function)]
        return method(field_one(payload), timeout=PATIENCE, metadata=metadata)


def refusal(*args):
    with pytest.raises(grpc.RpcError) as caught:
        invoke(*args)
    return caught.value.code().name, caught.value.details()


def issue(folder, role, job="default"):
    certs = folder / f"{role}-{job}"
    succeed("certs", "issue", "--role", role, "--job", job, "--out", certs)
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
    for role, job in [("client", "default"), ("worker", "default"), ("worker", "other")]:
        status, _ = refusal(served[0], issue(tmp_path, role, job), "rankwire.python", payload)
        assert status == "PERMISSION_DENIED"
    command = ["call", "--coordinator", served[1], "worker0", "rankwire.python", "-"]
    assert b"own workers may send pickles" in rankwire(*command, input=payload, text=False).stderr
    assert not trace.exists()
    pickle.loads(payload)
    assert trace.exists()


def test_allow_pickle_false_unpickles_nothing(run, tmp_path):
    run("named.no_pickles", 2, tmp_path / "trace")
