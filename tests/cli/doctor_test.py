"""`rankwire doctor`, against real certificates, servers and NCCL, and a double of the driver."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from support.command import (
    PATIENCE,
    Launch,
    assert_no_finding,
    await_addresses,
    binary,
    serving,
    succeed,
    worker,
)
from support.network import Network, require_namespaces

WORKER = ("--role", "worker", "--tenant", "vision", "--job", "train")
SECRET = "s" * 32


class Report:
    def __init__(self, done):
        assert_no_finding(done.stderr)
        *self.lines, summary = done.stdout.splitlines()
        self.text = done.stdout
        problems = sum(line.startswith("problem") for line in self.lines)
        assert summary.startswith(f"{problems} problem"), self.text
        assert done.returncode == min(problems, 1), self.text + done.stderr
        self.problems = problems

    def expect(self, verdict, topic, pattern):
        found = re.search(rf"^{verdict} +{topic} +.*{pattern}", self.text, re.MULTILINE)
        assert found, self.text
        return self


def address_of(bound):
    return f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def port():
    """A port that is ours, and refuses connections until the test listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        bound.settimeout(PATIENCE)
        yield bound


@pytest.fixture
def doctor(port):
    """By default, as the rank 0 that would host the coordinator at `port`, with two GPUs."""

    def run(*flags, command=None, **variables):
        defaults = {"RANKWIRE_MASTER": address_of(port), "LD_LIBRARY_PATH": binary("tests/doubles")}
        done = subprocess.run(
            [*(command or [binary("cli/rankwire")]), "doctor", *map(str, flags)],
            env={**os.environ, **defaults, **{key: str(text) for key, text in variables.items()}},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        return Report(done)

    return run


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authorities")
    for name in ("ours", "theirs"):
        succeed("certs", "init", folder / name)
    return folder / "ours", folder / "theirs"


def issue(authority, folder, *flags):
    succeed("certs", "issue", "--ca", authority, *(flags or WORKER), "--out", folder)
    return folder


@pytest.fixture
def certs(authorities, tmp_path):
    return issue(authorities[0], tmp_path / "certs")


def openssl(*args):
    program = Path(sys.prefix, "bin/openssl")
    subprocess.run([program, *map(str, args)], capture_output=True, check=True)


def sign_again(folder, authority, *flags):
    signer = ["-CA", authority / "ca.crt", "-CAkey", authority / "ca.key"]
    openssl("x509", "-in", folder / "tls.crt", *signer, *flags, "-out", folder / "new.crt")
    (folder / "new.crt").replace(folder / "tls.crt")
    return folder


def dated(first_year, last_year):
    return "-not_before", f"{first_year}0101000000Z", "-not_after", f"{last_year}0101000000Z"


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
                connection.settimeout(PATIENCE)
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
            connection.settimeout(PATIENCE)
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


def test_a_fresh_host_is_healthy_and_stays_untouched(doctor, tmp_path):
    report = doctor(XDG_CONFIG_HOME=tmp_path)
    report.expect("ok", "settings", "rank 0 of 1")
    report.expect("note", "credentials", f"no secret in {tmp_path}/rankwire/secret yet")
    report.expect("ok", "address", "127.0.0.1, because the job's address is loopback")
    report.expect("note", "coordinator", "as rank 0, this worker would host it")
    assert (report.problems, list(tmp_path.iterdir())) == (0, [])


def test_the_place_and_the_address_come_from_another_launcher(doctor, port):
    torch = {"RANK": 3, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
    report = doctor(RANKWIRE_MASTER="", MASTER_PORT=port.getsockname()[1] - 1000, **torch)
    report.expect("ok", "settings", "rank 3 of 8, local rank 1")
    report.expect("problem", "coordinator", f"{address_of(port)} was refused: start the job")


def test_every_bad_variable_is_a_finding_and_the_other_checks_run(doctor):
    bad = {"LOG": "loud", "JOB": "a b", "TRANSPORT": "\x1b[2J", "SECRET": "hunter2", "RANK": "x"}
    report = doctor(**{f"RANKWIRE_{name}": value for name, value in bad.items()})
    for name in bad:
        report.expect("problem", "settings", f"RANKWIRE_{name}")
    report.expect("note", "credentials", "not checked").expect("ok", "nccl", "")
    assert "\x1b" not in report.text
    assert "hunter2" not in report.text


def test_a_bad_coordinator_variable_is_not_replaced_by_the_default(doctor):
    report = doctor(RANKWIRE_MASTER="no port")
    report.expect("problem", "settings", "RANKWIRE_MASTER").expect(
        "note", "coordinator", "not chec"
    )


def test_an_interface_that_does_not_exist(doctor):
    doctor(RANKWIRE_IFNAME="nosuch0").expect("problem", "address", "does not exist; `ip address`")


def test_a_secret_is_named_but_not_shown(doctor):
    report = doctor("--job", "train", RANKWIRE_SECRET=SECRET)
    report.expect("ok", "credentials", 'job "train".* secret in RANKWIRE_SECRET')
    assert SECRET not in report.text


def test_a_secret_that_others_can_read(doctor, tmp_path):
    file = tmp_path / "rankwire/secret"
    file.parent.mkdir()
    file.write_text(SECRET)
    file.chmod(0o644)
    doctor(XDG_CONFIG_HOME=tmp_path).expect("problem", "credentials", "chmod 600")


def test_a_good_certificate_and_a_running_job(doctor, job, certs):
    report = doctor("--certs", certs, "--coordinator", job.coordinator)
    report.expect("ok", "credentials", rf'job "train" \(tenant "vision"\), by the cert.* {certs}')
    report.expect("ok", "credentials", "the certificate expires on 2.* UTC, in (89|90) days")
    report.expect("ok", "coordinator", 'answers: job "train", generation 1: 2 RUNNING')
    assert report.text.endswith("0 problems, 0 warnings\n")


def test_a_near_expiry_is_a_warning(doctor, authorities, tmp_path):
    report = doctor("--certs", issue(authorities[0], tmp_path, *WORKER, "--days", 3))
    assert report.expect("warning", "credentials", "in [23] days: renew it").problems == 0


def test_an_authority_that_ends_first_is_the_one_to_renew(doctor, authorities, certs):
    ours = authorities[0]
    own_key = ("-key", ours / "ca.key")
    openssl("x509", "-in", ours / "ca.crt", *own_key, "-days", 5, "-out", certs / "ca.crt")
    doctor("--certs", certs).expect("warning", "credentials", "authority expires.*make a new one")


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        (dated(2020, 2021), "expired on 2021-01-01.*rankwire certs issue"),
        (dated(2120, 2121), "is not valid until 2120-01-01.*clock"),
        (("-clrext",), "identity.*rankwire certs issue"),
    ],
)
def test_a_bad_certificate(doctor, authorities, certs, flags, finding):
    sign_again(certs, authorities[0], *flags)
    doctor("--certs", certs).expect("problem", "credentials", finding)


@pytest.mark.parametrize(
    ("file", "finding"),
    [("ca.crt", "not signed by the authority.*must hold"), ("tls.key", "does not match.*new set")],
)
def test_a_file_from_another_set(doctor, authorities, certs, tmp_path, file, finding):
    shutil.copy(issue(authorities[1], tmp_path / "other") / file, certs)
    doctor("--certs", certs).expect("problem", "credentials", finding)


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


def test_each_gpu_is_listed(doctor):
    report = doctor(CUDA_DOUBLE_DEVICES=3, LOCAL_RANK=3, RANK=0, WORLD_SIZE=4)
    report.expect("ok", "cuda", r"the driver is for CUDA 1\d\.\d$")
    assert re.findall(r"GPU (\d): \w.*, \d+\.\d GiB", report.text) == ["0", "1", "2"]
    report.expect("warning", "cuda", "local rank 3 has no GPU")


def test_no_gpu_is_a_note(doctor):
    report = doctor(CUDA_DOUBLE_DEVICES=0)
    assert report.expect("note", "cuda", "no CUDA device.*nvidia-smi").problems == 0


def test_a_broken_driver_is_a_problem(doctor, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("cut short")
    doctor(LD_LIBRARY_PATH=tmp_path).expect("problem", "cuda", "too short.*install NVIDIA's driver")


@pytest.mark.parametrize(("devices", "verdict"), [(1, "problem"), (0, "note")])
def test_only_a_gpu_needs_nccl(doctor, tmp_path, devices, verdict):
    (tmp_path / "libcuda.so.1").symlink_to(binary("tests/doubles/libcuda.so.1"))
    (tmp_path / "libnccl.so.2").touch()
    report = doctor(LD_LIBRARY_PATH=tmp_path, CUDA_DOUBLE_DEVICES=devices)
    report.expect(verdict, "nccl", "no NCCL library.*install NCCL")


def test_a_library_that_crashes_is_a_finding(doctor, tmp_path):
    # The loader maps a file that was cut short, and gets SIGBUS.
    whole = Path(binary("tests/doubles/libcuda.so.1")).read_bytes()
    (tmp_path / "libcuda.so.1").write_bytes(whole[:4096])
    report = doctor(LD_LIBRARY_PATH=tmp_path, ASAN_OPTIONS="handle_sigbus=0:handle_segv=0")
    report.expect("problem", "cuda", "the check crashed.*nvidia-smi").expect(r"\w+", "nccl", "")


def test_an_nccl_that_cannot_revoke(doctor):
    folders = ":".join(binary(f"tests/{name}") for name in ("doubles/no_revoke", "doubles"))
    report = doctor(LD_LIBRARY_PATH=folders)
    report.expect("ok", "nccl", r"2\.21\.\d+ in .*no_revoke/libnccl.so.2, without ncclCommRevoke")


@pytest.fixture
def real_nccl(tmp_path):
    """A folder with only the real library, where pip would put it."""
    folder = tmp_path / "nvidia/nccl/lib"
    folder.mkdir(parents=True)
    library = Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "lib/libnccl.so.2")
    (folder / library.name).symlink_to(library)
    return folder


def test_the_real_nccl(doctor, real_nccl):
    header = Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    report = doctor(LD_LIBRARY_PATH=real_nccl)
    report.expect("ok", "nccl", f"{version} in {real_nccl}/libnccl.so.2, with ncclCommRevoke")


def test_python_reports_the_nccl_that_python_programs_get(doctor, real_nccl, tmp_path):
    # As a script it needs no import of the extension, which a sanitized build could not load.
    command = [sys.executable, "-P", binary("python/rankwire/__main__.py")]
    doctor(command=command, PYTHONPATH=tmp_path).expect("ok", "nccl", f"in {real_nccl}/")
    doctor(command=command).expect("ok", "nccl", "in .*tests/doubles/")


@pytest.mark.slow
def test_a_library_that_hangs_is_a_finding(doctor, tmp_path):
    os.mkfifo(tmp_path / "libnccl.so.2")
    doctor(LD_LIBRARY_PATH=tmp_path).expect("problem", "nccl", "did not end within 10 s")
