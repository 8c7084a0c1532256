"""Every method of every service, on every kind of port, called with every kind of identity."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.cluster import Cluster, Worker
from support.command import Launch, serving, worker
from support.standard_client import COORDINATOR_NAME, connect, methods, outcome, start, stream

TENANT, JOB = "vision", "train"
JOB_NAME = f"{JOB}.{TENANT}.rankwire"
SCOPES = {
    "same job": (TENANT, JOB),
    "whole tenant": (TENANT, None),
    "other job": (TENANT, "evaluate"),
    "other tenant": ("speech", JOB),
    "whole other tenant": ("audio", None),
}
IDENTITIES = [
    *((role, scope) for role in ("worker", "client", "observer") for scope in SCOPES),
    ("admin", None),
    ("coordinator", None),
]
DENIED = "PERMISSION_DENIED"

ATTEND, GET_STATUS, LIST_JOBS, REMOVE_JOB, EVICT = (
    f"/rankwire.v1.Coordinator/{name}"
    for name in ("Attend", "GetStatus", "ListJobs", "RemoveJob", "Evict")
)
ANY_PORT = "worker standalone launcher"
COORDINATORS = "standalone launcher"
READERS = "worker client observer admin"
OUR_JOB = {"tenant": TENANT, "job": JOB}
ECHO = {"message": b"x", "function": "echo"}

# The ports that serve a method, the roles that may call it, a request, and what those roles get.
# A request that would change the job is one that the service itself rejects.
RULES = {
    "/paddle.distributed.RpcBaseService/Send": ("worker", "worker client", ECHO, "OK"),
    "/paddle.distributed.RpcBaseService/InvokeRpc": ("worker", "worker client", ECHO, "OK"),
    "/rankwire.v1.Peer/Exchange": ("worker", "worker client", {}, "OK"),
    ATTEND: (COORDINATORS, "worker", "a hello", "INVALID_ARGUMENT"),
    GET_STATUS: (COORDINATORS, READERS, OUR_JOB, "OK"),
    LIST_JOBS: (COORDINATORS, READERS, OUR_JOB, "OK"),
    REMOVE_JOB: (COORDINATORS, "admin", {"job": JOB}, "INVALID_ARGUMENT"),
    EVICT: (COORDINATORS, "worker admin", OUR_JOB, "INVALID_ARGUMENT"),
    "/rankwire.v1.Inspector/GetStack": ("worker", "worker observer", {}, "OK"),
    "/rankwire.v1.Inspector/Trace": ("worker", "worker observer", {}, "OK"),
    "/rankwire.v1.Launcher/Follow": ("launcher", "worker", {}, "OK"),
    "/rankwire.v1.Pass/Renew": (ANY_PORT, READERS, {}, "NOT_FOUND"),
    "/grpc.health.v1.Health/Check": (ANY_PORT, READERS + " coordinator", {}, "OK"),
    "/grpc.health.v1.Health/Watch": (ANY_PORT, READERS + " coordinator", {}, "OK"),
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": (ANY_PORT, READERS, {}, "OK"),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (ANY_PORT, READERS, {}, "OK"),
}


def expected(port, path, role, scope):
    ports, roles, _, served = RULES[path]
    outsider = scope is not None and "other" in scope
    if outsider and port != "standalone":
        return DENIED
    if port not in ports.split():
        return "UNIMPLEMENTED"
    if role not in roles.split():
        return DENIED
    if path == ATTEND and outsider and "tenant" in scope:
        return "OK"  # It starts its own tenant's job of that name.
    return DENIED if outsider and path.startswith("/rankwire.v1.Coordinator/") else served


def first_answer(channel, path, request):
    """The name of the status, and the details. A response stands for OK, unless it is a refusal."""
    call = stream(channel, path, [request])
    try:
        response = next(call, None)
    except grpc.RpcError as failure:
        return failure.code().name, failure.details()
    call.cancel()
    if path == ATTEND and response.HasField("refusal"):
        names = {code.value[0]: code.name for code in grpc.StatusCode}
        return names[response.refusal.code], response.refusal.message
    return "OK", ""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("access")) as cluster:
        yield start(cluster)


@pytest.fixture(scope="module")
def ports(site):
    """Where job "train" of tenant "vision" can be reached. It must outlive all the callers."""
    (member,) = site.job(TENANT, JOB)
    flags = ["-n", 1, *site.flags("worker", TENANT, JOB)]
    launched = Launch(site.folder / "launch", [*flags, *serving()])
    try:
        launched.await_output(r"OK \S+:\d+\n")
        yield {
            "worker": (member.do("address"), JOB_NAME),
            "standalone": (site.address, COORDINATOR_NAME),
            "launcher": (launched.coordinator, JOB_NAME),
        }
        member.do("shutdown")
        assert launched.finish() == 0, launched.log
    finally:
        launched.kill()


@pytest.fixture(scope="module")
def hello():
    """Makes a Hello for a job of two. The coordinator may probe its port, so that is ours."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        place = {"ip": "127.0.0.1", "port": holder.getsockname()[1]}
        me = {"name": "guest", "rank": 1, "incarnation": 7, **place}
        rest = {"worker": me, "world_size": 2, "heartbeat_timeout": 60}
        yield lambda job: {"hello": {"job": job, **rest}}


def caller(site, place, role, scope):
    certs = role and site.certs(role, *SCOPES.get(scope, ()))
    return connect(*place, site.ca, certs)


def test_every_method_has_a_rule():
    assert set(methods()) == set(RULES)


@pytest.mark.parametrize("port", ANY_PORT.split())
def test_each_identity_may_call_what_its_role_and_scope_allow_and_no_more(site, ports, hello, port):
    wrong = []
    for role, scope in [*IDENTITIES, (None, None)]:
        with caller(site, ports[port], role, scope) as channel:
            for path in methods():
                request = hello(JOB) if path == ATTEND else RULES[path][2]
                code, details = first_answer(channel, path, request)
                wanted = expected(port, path, role, scope) if role else "UNAVAILABLE"
                if code != wanted or (scope == "whole other tenant" and JOB in details):
                    wrong.append(f"{role} ({scope}), {path}: {code}, not {wanted}: {details}")
    assert not wrong, "\n".join(wrong)


@pytest.fixture(scope="module")
def neighbour(site, ports):
    """The name of a second job of our tenant."""
    site.job(TENANT, "unannounced")
    return "unannounced"


@pytest.mark.parametrize("scope", SCOPES)
def test_a_request_that_names_nothing_matches_only_the_callers_jobs(site, ports, neighbour, scope):
    visible = {"same job": {JOB}, "whole tenant": {JOB, neighbour}}.get(scope, set())
    with caller(site, ports["standalone"], "observer", scope) as channel:
        code, _, (listing,) = outcome(channel, LIST_JOBS, {})
        assert code == "OK"
        assert {each.job for each in listing.jobs if each.tenant == TENANT} == visible
        assert {each.tenant for each in listing.jobs} <= {SCOPES[scope][0]}
        _, details, statuses = outcome(channel, GET_STATUS, {})
        assert {each.job for each in statuses if each.tenant == TENANT} <= visible
        assert neighbour in visible or neighbour not in details


@pytest.mark.parametrize("scope", ["same job", "other tenant", "whole other tenant"])
def test_a_job_out_of_reach_looks_like_one_that_does_not_exist(site, ports, neighbour, scope):
    with caller(site, ports["standalone"], "worker", scope) as channel:
        for path in (GET_STATUS, LIST_JOBS, REMOVE_JOB):
            for tenant in ("", TENANT, "speech"):
                real, absent = (
                    repr(outcome(channel, path, {"tenant": tenant, "job": job})).replace(job, "JOB")
                    for job in (neighbour, "absent")
                )
                assert real == absent


def test_a_hello_joins_no_job_but_its_certificates(site, ports, neighbour, hello):
    with caller(site, ports["standalone"], "worker", "same job") as channel:
        for job in (neighbour, "new", JOB + "2", JOB[:-1]):
            assert first_answer(channel, ATTEND, hello(job))[0] == DENIED
    with connect(*ports["standalone"], site.ca, site.certs("worker", "text")) as channel:
        for job in ("", f"../{TENANT}/{neighbour}", f"{TENANT}/{neighbour}", neighbour + "\0"):
            assert first_answer(channel, ATTEND, hello(job))[0] == "INVALID_ARGUMENT"
        assert first_answer(channel, ATTEND, hello(neighbour))[0] == "OK"
    with caller(site, ports["standalone"], "admin", None) as channel:
        for tenant, size in [(TENANT, 1), ("text", 2)]:
            (status,) = outcome(channel, GET_STATUS, {"tenant": tenant, "job": neighbour})[2]
            assert len(status.workers) == size
            assert not status.candidates


class Recorder(grpc.GenericRpcHandler):
    def __init__(self):
        self.paths = []

    def service(self, details):
        self.paths.append(details.method)


@pytest.mark.parametrize(
    ("role", "scope"),
    [
        ("worker", "same job"),
        ("worker", "other job"),
        ("worker", "other tenant"),
        ("worker", "whole other tenant"),
        ("client", "same job"),
        ("coordinator", None),
    ],
)
def test_a_worker_opens_no_call_to_a_wrong_identity_at_a_peers_address(site, role, scope):
    certs, recorder = site.certs(role, *SCOPES.get(scope, ())), Recorder()
    pair = [(certs / name).read_bytes() for name in ("tls.key", "tls.crt")]
    with ThreadPoolExecutor(1) as threads, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        server = grpc.server(threads, [recorder])
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        server.start()
        try:
            env = {"RANKWIRE_CERTS": str(site.certs("worker", TENANT, JOB))}
            sender = site.spawn(worker(), Worker, env=env)
            sender.do("set rank=0")
            sender.do(f"peer sender 0 127.0.0.1:{holder.getsockname()[1]}")
            sender.do(f"peer receiver 1 127.0.0.1:{port}")
            sender.do("start")
            answer = sender.ask("call receiver echo payload")
        finally:
            server.stop(None).wait()
    if (role, scope) == ("worker", "same job"):
        assert "/rankwire.v1.Peer/Exchange" in recorder.paths
    else:
        assert answer.startswith(DENIED), answer
        assert not recorder.paths
