"""`rankwire doctor` against coordinators, and servers that are none."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.command import (
    WAIT_LIMIT,
    Launch,
    await_addresses,
    binary,
    serving,
    worker,
)
from support.doctor import SECRET, WORKER, address_of, dated, issue, sign_again
from support.network import Network, require_namespaces


@pytest.fixture(scope="module")
def job(authorities, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    certs = issue(authorities[0], folder / "certs")
    job = Launch(folder / "launch", ["-n", 2, "--certs", certs, *serving()])
    try:
        await_addresses(job, 2)
        yield job
    finally:
        job.kill()


@pytest.fixture
def serve(port):
    """Has `handle` deal with each connection to `port`, and returns the address."""
    threads = []

    def loop(handle):
        while True:
            try:
                connection, _ = port.accept()
            except OSError:
                return
            with connection:
                connection.settimeout(WAIT_LIMIT)
                try:
                    handle(connection)
                except OSError:
                    continue

    def start(handle):
        port.listen()
        threads.append(threading.Thread(target=loop, args=(handle,)))
        threads[-1].start()
        return address_of(port)

    yield start
    for thread in threads:
        port.shutdown(socket.SHUT_RDWR)
        thread.join()


def tls_server(folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    context.set_alpn_protocols(["h2"])

    def handle(connection):
        try:
            context.wrap_socket(connection.dup(), server_side=True).close()
        except ssl.SSLError:
            # Closing with unread input would reset the connection, and could lose the alert.
            connection.shutdown(socket.SHUT_WR)
            connection.settimeout(WAIT_LIMIT)
            while connection.recv(4096):
                pass

    return handle


@pytest.fixture
def hosts(tmp_path):
    require_namespaces()
    network = Network(tmp_path)
    try:
        yield network.hosts(2)
    finally:
        network.close()


def inside(host):
    return [*host.enter, binary("cli/rankwire")]


def test_a_good_certificate_and_a_running_job(doctor, job, certs):
    report = doctor("--certs", certs, "--coordinator", job.coordinator)
    report.expect("ok", "credentials", rf'job "train" \(tenant "vision"\), by the cert.* {certs}')
    report.expect("ok", "credentials", "the certificate expires on 2.* UTC, in (89|90) days")
    report.expect("ok", "coordinator", 'answers: job "train", generation 1: 2 RUNNING')
    assert report.text.endswith("0 problems, 0 warnings\n")


def test_without_credentials_the_coordinator_is_still_tried(doctor, job, tmp_path):
    report = doctor("--certs", tmp_path / "missing", "--coordinator", job.coordinator)
    report.expect("problem", "credentials", "missing/ca.crt.*RANKWIRE_CERTS takes a folder")
    report.expect("problem", "coordinator", "something listens.*no credentials")


def test_a_name_that_does_not_resolve(doctor):
    # A label this long is refused before any name server is asked.
    report = doctor("--coordinator", "x" * 70 + ".invalid:1")
    report.expect("problem", "coordinator", "cannot resolve.*give an IP address")


def test_a_connection_that_times_out(doctor, port):
    port.listen(0)
    # With its one place taken, the kernel drops further attempts.
    with socket.create_connection(port.getsockname()):
        doctor().expect("problem", "coordinator", "timed out.*firewall")


def test_a_server_that_stays_silent(doctor, port):
    port.listen()
    doctor(RANKWIRE_SECRET=SECRET).expect("problem", "coordinator", "was silent.*not stopped")


def test_a_server_of_another_protocol(doctor, serve):
    serve(lambda peer: peer.recv(1 << 16) and peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    doctor(RANKWIRE_SECRET=SECRET).expect("problem", "coordinator", "does not speak TLS")
    doctor("--insecure").expect("problem", "coordinator", "does not answer as a coordinator")


def test_a_grpc_server_that_is_no_coordinator(doctor):
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        report = doctor("--insecure", "--coordinator", address)
    finally:
        server.stop(None).wait()
    report.expect("problem", "coordinator", "speaks gRPC, but is no coordinator")


def test_tls_that_is_off_on_our_side_only(doctor, job):
    report = doctor("--insecure", "--coordinator", job.coordinator)
    report.expect("warning", "credentials", "TLS is off")
    report.expect("problem", "coordinator", "speaks TLS, which is off here")


def test_a_coordinator_without_tls(doctor, launch):
    address = launch("-n", 1, "--insecure", *serving()).coordinator
    report = doctor("--coordinator", address, RANKWIRE_SECRET=SECRET)
    report.expect("problem", "coordinator", "RANKWIRE_INSECURE for every process")


def test_a_coordinator_of_another_authority(doctor, job, authorities, tmp_path):
    report = doctor("--certs", issue(authorities[1], tmp_path), "--coordinator", job.coordinator)
    report.expect("problem", "coordinator", "different authority.*from one authority")


def test_a_coordinator_of_another_job(doctor, job, authorities, tmp_path):
    certs = issue(authorities[0], tmp_path, *WORKER[:-1], "other")
    report = doctor("--certs", certs, "--coordinator", job.coordinator)
    report.expect("problem", "coordinator", 'is a worker of job "train".*check RANKWIRE_JOB')


def test_a_coordinator_that_denies_permission(doctor, job, authorities, tmp_path):
    certs = issue(authorities[0], tmp_path, "--role", "admin")
    report = doctor("--certs", certs, "--job", "other", "--coordinator", job.coordinator)
    report.expect("problem", "coordinator", 'refused us.*taken by job "train"')


def test_a_coordinator_whose_certificate_has_expired(doctor, serve, authorities, certs, tmp_path):
    old = sign_again(issue(authorities[0], tmp_path / "old"), authorities[0], *dated(2020, 2021))
    serve(tls_server(old))
    doctor("--certs", certs).expect("problem", "coordinator", "has expired.*renew it")


@pytest.fixture
def stranger(authorities, tmp_path):
    """It trusts our authority, which does not trust it."""
    folder = issue(authorities[1], tmp_path / "stranger")
    (folder / "ca.crt").write_text("".join((each / "ca.crt").read_text() for each in authorities))
    return folder


def test_a_coordinator_that_rejects_our_certificate(doctor, job, stranger):
    report = doctor("--certs", stranger, "--coordinator", job.coordinator)
    report.expect("problem", "coordinator", "rejects our certificate.*its ca.crt")


def test_the_reason_of_a_rejection_is_passed_on(doctor, serve, certs, stranger):
    serve(tls_server(certs))
    report = doctor("--certs", stranger)
    report.expect("problem", "coordinator", r"rejects our certificate \(unknown CA\): add our")


def test_a_server_that_hangs_up_at_once_is_not_said_to_reject_us(doctor, serve, certs):
    serve(lambda peer: None)
    doctor("--certs", certs).expect("problem", "coordinator", "does not answer as a coordinator")


def test_the_route_decides_the_address_and_loopback_is_a_warning(doctor, hosts):
    ours, theirs = hosts
    flags = ("--coordinator", f"{theirs.address}:29500")
    report = doctor(*flags, command=inside(ours))
    report.expect("ok", "address", f"{ours.address}, because it routes to the coordinator")
    report = doctor(*flags, command=inside(ours), RANKWIRE_IFNAME="lo")
    report.expect("warning", "address", "cannot reach a loopback address.*RANKWIRE_IFNAME")

    rank_zero = {"RANKWIRE_MASTER": flags[1], "RANK": 0, "WORLD_SIZE": 2}
    report = doctor(command=inside(ours), **rank_zero)
    report.expect("warning", "coordinator", "is not an address of this host.*forwards here")
    report = doctor(command=inside(ours), RANKWIRE_INSECURE=1, **rank_zero)
    report.expect("problem", "coordinator", "is not an address of this host")
    report = doctor("--coordinator", "198.51.100.1:1", command=inside(ours))
    report.expect("problem", "coordinator", "unreachable.*ip route")


def test_with_no_address_only_the_local_default_is_tried(doctor, hosts):
    host = hosts[0]
    report = doctor(command=inside(host), RANKWIRE_MASTER="")
    report.expect("note", "coordinator", "no address is set")
    assert report.expect("note", "coordinator", "no job runs at 127.0.0.1:29777").problems == 0

    local = host.start(*worker())
    assert [local.ask(line) for line in ("set master=127.0.0.1:29777", "start")] == ["OK"] * 2
    doctor(command=inside(host), RANKWIRE_MASTER="").expect("ok", "coordinator", "1 RUNNING")
    report = doctor(command=inside(host), RANKWIRE_MASTER="", RANKWIRE_SECRET=SECRET)
    assert report.expect("warning", "coordinator", "different secret").problems == 0
