"""Health checking and reflection, on a worker's port and on a coordinator's."""

import itertools
import threading

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from support.cluster import Cluster
from support.command import wait_until
from support.standard_client import COORDINATOR_NAME, connect, methods, outcome, start, stream

CHECK, WATCH = (f"/grpc.health.v1.Health/{name}" for name in ("Check", "Watch"))
REFLECT, REFLECT_ALPHA = (
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ("v1", "v1alpha")
)
INVOKE = "/paddle.distributed.RpcBaseService/InvokeRpc"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3
EVERYWHERE = {"rankwire.v1.Pass", *(path.split("/")[1] for path in (CHECK, REFLECT, REFLECT_ALPHA))}
SERVICES = {
    "worker": EVERYWHERE
    | {"paddle.distributed.RpcBaseService", "rankwire.v1.Peer", "rankwire.v1.Inspector"},
    "coordinator": EVERYWHERE | {"rankwire.v1.Coordinator"},
}


def client(cluster, worker=None, *options):
    place = (
        (worker.do("address"), "train.vision.rankwire")
        if worker
        else (cluster.address, COORDINATOR_NAME)
    )
    return connect(*place, cluster.ca, cluster.certs("client", "vision", "train"), *options)


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("standard")) as cluster:
        (worker,) = start(cluster).job("vision", "train")
        with client(cluster, worker) as to_worker, client(cluster) as to_coordinator:
            yield {"worker": to_worker, "coordinator": to_coordinator}


@pytest.mark.parametrize("port", SERVICES)
def test_health_knows_the_services_of_its_own_port(channels, port):
    for service in {"", "rankwire", "rankwire.v1.Peer/Exchange"}.union(*SERVICES.values()):
        known = service == "" or service in SERVICES[port]
        code, _, responses = outcome(channels[port], CHECK, {"service": service})
        expected = ("OK", [SERVING]) if known else ("NOT_FOUND", [])
        assert (code, [each.status for each in responses]) == expected, service
        watch = stream(channels[port], WATCH, [{"service": service}])
        assert next(watch).status == (SERVING if known else SERVICE_UNKNOWN)
        assert watch.cancel(), "the watch has ended by itself"


@pytest.mark.parametrize("path", [REFLECT, REFLECT_ALPHA])
@pytest.mark.parametrize("port", SERVICES)
def test_reflection_lists_what_the_port_serves(channels, port, path):
    code, _, (response,) = outcome(channels[port], path, {"host": "here", "list_services": ""})
    listed = [each.name for each in response.list_services_response.service]
    assert (code, sorted(listed)) == ("OK", sorted(SERVICES[port]))
    assert response.valid_host == response.original_request.host == "here"


def with_imports(file):
    return {file.name}.union(*map(with_imports, file.dependencies))


def test_reflection_gives_each_symbols_file_and_then_all_that_it_needs(channels):
    ring = "proto/ring.proto"
    asked = [({"file_by_filename": ring}, ring)]
    for name in ("Ring", "Ring.Purpose", "Ring.root"):
        asked.append(({"file_containing_symbol": f"rankwire.v1.{name}"}, ring))
    for method in methods().values():
        service = method.containing_service
        for symbol in (method, service):
            asked.append(({"file_containing_symbol": symbol.full_name}, service.file.name))
    _, _, responses = outcome(channels["worker"], REFLECT, *(request for request, _ in asked))
    for (_, name), response in zip(asked, responses, strict=True):
        files = response.file_descriptor_response.file_descriptor_proto
        assert files, response
        assert descriptor_pb2.FileDescriptorProto.FromString(files[0]).name == name
        pool = descriptor_pool.DescriptorPool()
        for file in reversed(files):
            pool.AddSerializedFile(file)
        assert len(files) == len(with_imports(pool.FindFileByName(name)))


def test_reflection_answers_what_it_lacks_with_an_error_and_goes_on(channels):
    symbols = ["", ".", "rankwire.v1.", "rankwire.v1.Peer.Absent", "rankwire.v1.Peer\0", "x" * 999]
    lacking = [
        *({"file_containing_symbol": symbol} for symbol in symbols),
        *({"file_by_filename": name} for name in ["", "absent.proto"]),
        {"file_containing_extension": {"containing_type": "rankwire.v1.Ring"}},
        {"all_extension_numbers_of_type": "rankwire.v1.Ring"},
    ]
    code, _, responses = outcome(channels["worker"], REFLECT, *lacking, {})
    assert code == "OK"
    assert [each.error_response.error_code for each in responses] == [5] * len(lacking) + [3]


@pytest.mark.parametrize("path", [CHECK, WATCH, REFLECT])
def test_a_malformed_or_long_request_is_refused(channels, path):
    assert outcome(channels["worker"], path, b"\x0a\x7fshort")[0] == "INVALID_ARGUMENT"
    assert outcome(channels["worker"], path, bytes(5000))[0] == "RESOURCE_EXHAUSTED"


def test_a_worker_is_not_serving_while_its_last_calls_finish(cluster):
    (worker,) = start(cluster).job("vision", "train", 1, "set close_wait=600")
    with client(cluster, worker) as channel:
        watch = stream(channel, WATCH, [{}])
        assert next(watch).status == SERVING
        held = stream(channel, INVOKE, [{"message": b"", "function": "hold"}])
        count = {"message": b"", "function": "held"}
        wait_until(lambda: outcome(channel, INVOKE, count)[2][0].message == b"1")
        worker.tell("shutdown")
        assert next(watch).status == NOT_SERVING
        assert outcome(channel, CHECK, {})[2][0].status == NOT_SERVING
        held.cancel()
        worker.result()
        assert watch.code() == grpc.StatusCode.UNAVAILABLE


def test_a_coordinator_tells_its_watchers_that_it_stops(cluster):
    with client(start(cluster)) as channel:
        watch = stream(channel, WATCH, [{}])
        assert next(watch).status == SERVING
        cluster.coordinator.process.terminate()
        assert next(watch).status == NOT_SERVING
        assert cluster.coordinator.wait() == 0


def test_a_caller_that_reads_no_answers_is_not_read_and_holds_up_no_stop(cluster):
    (worker,) = start(cluster).job("vision", "train", 1, "set close_wait=600")
    # Four times what the server's window holds.
    most, request = 2000, {"host": "h" * 4000, "file_by_filename": "proto/ring.proto"}
    sent, over = [0], threading.Event()

    def requests():
        for sent[0] in range(1, most + 1):
            yield request

    with client(cluster, worker, ("grpc.http2.bdp_probe", 0)) as channel:
        unread = stream(channel, REFLECT, requests())
        silent = stream(channel, CHECK, itertools.islice(iter(over.wait, True), 1))

        def stalled():
            before = sent[0]
            for _ in range(30):
                assert outcome(channel, CHECK, {})[0] == "OK"
            return before > 0 and sent[0] == before

        try:
            wait_until(stalled)
            assert sent[0] < most
            worker.do("shutdown")
            assert silent.code() == grpc.StatusCode.UNAVAILABLE
        finally:
            over.set()
            unread.cancel()
