"""Certificates that a trusted root has signed, and that must be refused all the same."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc.experimental.session_cache import ssl_session_cache_lru
from support import standard_client
from support.certificates import WORKER, mount, root
from support.cluster import Cluster, together
from support.command import WAIT_LIMIT, free_addresses, rankwire

COORDINATOR = "spiffe://example.org/coordinator"
ADMIN = "spiffe://example.org/admin"
NAME = "train.vision.rankwire"
IS_AUTHORITY = "the certificate is an authority.*CA:FALSE"
SIGNED_BY_WORKER = f"an authority in the chain has the Rankwire identity {WORKER}"


def abroad(uri):
    return uri.replace("example.org", "staging.test")


def authority_named(issuer, *uris):
    names = ",".join(f"URI:{uri}" for uri in uris)
    return issuer.sign(
        "/CN=mistake", f"subjectAltName={names},DNS:{NAME}", "basicConstraints=critical,CA:TRUE"
    )


# How to make a certificate for a URI that must be refused, and the cause.
BAD_CHAINS = {
    "authority": (authority_named, IS_AUTHORITY),
    "authority-that-may-not-sign": (
        lambda ca, uri: ca.issue(uri, "basicConstraints=CA:TRUE", "keyUsage=digitalSignature"),
        IS_AUTHORITY,
    ),
    "signed-by-a-worker": (
        lambda ca, uri: authority_named(ca, WORKER).issue(uri),
        SIGNED_BY_WORKER,
    ),
    "two-below-a-worker": (
        lambda ca, uri: authority_named(ca, "urn:x:y", WORKER).intermediate("/CN=plain").issue(uri),
        SIGNED_BY_WORKER,
    ),
}


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return root(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def site(tmp_path):
    with Cluster(tmp_path, secret=True) as made:
        yield made


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory, ca):
    with Cluster(tmp_path_factory.mktemp("cluster"), secret=True) as made:
        yield made.start("--certs", ca.issue(COORDINATOR).mount(made.folder / "certs"))


def list_jobs(address, certs, *options):
    """As a stock client, which checks nothing of its own certificate, on a new connection."""
    own = ("grpc.use_local_subchannel_pool", 1)
    with standard_client.connect(address, NAME, certs, certs, own, *options) as channel:
        call = channel.unary_unary("/rankwire.v1.Coordinator/ListJobs").future(b"", WAIT_LIMIT)
        return f"{call.code().name} {call.details()}"


def session_cache():
    return ("grpc.ssl_session_cache", ssl_session_cache_lru(1))


@pytest.mark.parametrize("kind", BAD_CHAINS)
def test_a_bad_chain_is_refused_by_its_holder_and_by_a_server(coordinator, ca, tmp_path, kind):
    make, cause = BAD_CHAINS[kind]
    certs = make(ca, ADMIN).mount(tmp_path / "certs")
    assert re.search(f"tls.crt: {cause}", rankwire("doctor", "--certs", certs).stdout)
    assert re.match(f"UNAUTHENTICATED .*{cause}", list_jobs(coordinator.address, certs))


@pytest.mark.parametrize("kind", BAD_CHAINS)
def test_a_server_with_a_bad_chain_is_refused(ca, tmp_path, kind):
    make, cause = BAD_CHAINS[kind]
    holder = make(ca, COORDINATOR)
    server = grpc.server(ThreadPoolExecutor(1))
    pair = (holder.key.encode(), holder.chain.encode())
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        certs = ca.issue().mount(tmp_path / "certs")
        flags = ["--certs", certs, "--coordinator", f"127.0.0.1:{port}"]
        done = rankwire("status", *flags, env={"RANKWIRE_LOG": "debug"})
    finally:
        server.stop(0).wait()
    assert re.search(f"the server at 127.0.0.1:{port} is refused: {cause}", done.stderr)
    assert f"the TLS handshake with 127.0.0.1:{port} failed: " in done.stderr


def test_resuming_a_tls_session_hides_no_bad_chain_and_breaks_no_good_one(
    coordinator, ca, tmp_path
):
    """The second connection shows no intermediates."""
    minted = authority_named(ca, WORKER).issue(ADMIN).mount(tmp_path / "minted")
    cache = session_cache()
    assert SIGNED_BY_WORKER in list_jobs(coordinator.address, minted, cache)
    assert "the TLS session is resumed" in list_jobs(coordinator.address, minted, cache)

    spire = ca.intermediate("/CN=spire", "subjectAltName=URI:spiffe://example.org")
    for name, issuer in {"direct": ca, "indirect": spire.intermediate("/CN=lower")}.items():
        honest, cache = issuer.issue(ADMIN).mount(tmp_path / name), session_cache()
        for _ in range(3):
            assert list_jobs(coordinator.address, honest, cache).startswith("OK")


def test_an_authority_with_an_identity_is_no_root_either(site, ca, tmp_path):
    mistake = root(tmp_path, "/CN=mistake", f"subjectAltName=URI:{WORKER}")
    both = ca.root + mistake.root
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator", both))
    minted = mistake.issue(ADMIN).mount(tmp_path / "minted", both)
    assert list_jobs(site.address, minted).startswith("UNAVAILABLE")
    assert SIGNED_BY_WORKER in rankwire("doctor", "--certs", minted).stdout

    folder = mount(tmp_path / "authority", {"ca.crt": mistake.root, "ca.key": mistake.key})
    done = rankwire("certs", "issue", "--ca", folder, "--role", "admin", "--out", tmp_path / "out")
    assert (done.returncode, SIGNED_BY_WORKER in done.stderr) == (1, True)


def test_another_trust_domain_is_refused_by_either_end_alone(coordinator, ca, tmp_path):
    certs = ca.issue(abroad(WORKER)).mount(tmp_path / "certs")
    causes = {
        "": "is refused: the certificate is in the trust domain example.org, and this process is "
        "in staging.test",
        "example.org": "the caller is refused: the certificate is in the trust domain "
        "staging.test, and the server is in example.org",
    }
    for listed, cause in causes.items():
        env = {"RANKWIRE_TRUST_DOMAINS": listed}
        assert cause in coordinator.worker("vision", "train", certs=certs, env=env).ask("start")
        for command in ("status", "doctor"):
            done = rankwire(
                command, "--certs", certs, "--coordinator", coordinator.address, env=env
            )
            assert done.returncode != 0
            assert cause in done.stdout + done.stderr
            assert "RANKWIRE_TRUST_DOMAINS" in done.stdout + done.stderr


def test_each_process_accepts_only_the_domains_that_it_lists(site, ca, tmp_path):
    certs = ca.issue(COORDINATOR).mount(tmp_path / "coordinator")
    site.start("--certs", certs, config="trust_domains = a.test, staging.test")
    assert "accepting the trust domain staging.test" in site.coordinator.log
    both = {"RANKWIRE_TRUST_DOMAINS": "example.org,staging.test"}
    home, away = (ca.issue(uri).mount(tmp_path / uri[9]) for uri in (WORKER, abroad(WORKER)))
    strict, lenient, visitor = workers = [
        site.worker("vision", "train", 0, 3, certs=home),
        site.worker("vision", "train", 1, 3, certs=home, env=both),
        site.worker("vision", "train", 2, 3, certs=away, env=both),
    ]
    together(workers, "start")
    assert lenient.do("call 2 whoami") == "worker2"
    assert visitor.do("call 1 whoami") == "worker1"
    assert "trust domain staging.test, and this process" in strict.ask("call 2 whoami")
    assert "trust domain staging.test, and the server" in visitor.ask("call 0 whoami")
    longer = ca.issue("spiffe://staging.test.org/admin").mount(tmp_path / "longer")
    assert "trust domain staging.test.org" in list_jobs(site.address, longer)


def test_launchers_of_two_trust_domains_do_not_link(launch, ca, tmp_path):
    place = ["-n", 1, "--nnodes", 2, "--master", free_addresses(1)[0]]
    _, follower = (
        launch(
            *place, "--node-rank", rank, "--certs", ca.issue(uri).mount(tmp_path / uri[9]), "true"
        )
        for rank, uri in enumerate((WORKER, abroad(WORKER)))
    )
    assert follower.finish() == 1
    assert "the certificate is in the trust domain example.org" in follower.log


def test_a_renewal_does_not_move_a_folder_to_another_domain(tmp_path, ca):
    certs = ca.issue(ADMIN).mount(tmp_path / "certs")
    folder = mount(tmp_path / "authority", {"ca.crt": ca.root, "ca.key": ca.key})
    done = rankwire("certs", "issue", "--ca", folder, "--role", "admin", "--out", certs)
    assert "holds a certificate of the trust domain example.org" in done.stderr


@pytest.mark.parametrize("value", ["", "spiffe://a.test"])
def test_a_bad_list_in_the_configuration_file_is_named(tmp_path, value):
    (tmp_path / "file").write_text(f"trust_domains = {value}\n")
    done = rankwire("coordinator", "--listen", "127.0.0.1:0", "--config", tmp_path / "file")
    assert f'line 1: trust_domains is "{value}": list' in done.stderr
