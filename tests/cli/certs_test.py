"""`rankwire certs`, judged by TLS stacks that are not ours: Python's ssl and grpcio."""

import os
import re
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from support.certificates import mount, openssl, root, serial_in

DAY = 86400
WORKER = "--role worker --tenant vision --job train"


@pytest.fixture
def certs(tmp_path, monkeypatch):
    binary = Path(os.environ["RANKWIRE_TEST_BIN"]).resolve() / "cli/rankwire"
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, **variables):
        done = subprocess.run(
            [binary, "certs", *filter(None, line.split(" "))],
            env={"XDG_CONFIG_HOME": str(tmp_path / "config"), **variables},
            capture_output=True,
            text=True,
            umask=0,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def context(protocol, folder):
    made = ssl.SSLContext(protocol)
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    made.load_verify_locations(f"{folder}/ca.crt")
    made.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key")
    return made


def certificate(folder, seen_by=None):
    """The folder's certificate, as a client sees it after a mutual handshake in memory."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context(ssl.PROTOCOL_TLS_CLIENT, seen_by or folder).wrap_bio(down, up)
    server = context(ssl.PROTOCOL_TLS_SERVER, folder).wrap_bio(up, down, server_side=True)
    for side in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    server.do_handshake()
    return client.getpeercert()


def days_left(folder):
    return round((ssl.cert_time_to_seconds(certificate(folder)["notAfter"]) - time.time()) / DAY)


@pytest.mark.parametrize(
    ("flags", "path", "dns"),
    [
        (WORKER, "tenant/vision/job/train/worker", ["train.vision.rankwire"]),
        ("--role worker", "tenant/default/worker", ["*.default.rankwire"]),
        ("--role worker --job a_b", "tenant/default/job/a_b/worker", []),
        ("--role client --tenant vision", "tenant/vision/client", []),
        ("--role coordinator --host head.example", "coordinator", ["head.example"]),
        ("--role admin", "admin", []),
    ],
)
def test_the_flags_become_the_names(certs, flags, path, dns):
    certs("init ca")
    certs(f"issue --ca ca {flags} --out out")
    expected = [("URI", f"spiffe://rankwire/{path}"), *(("DNS", name) for name in dns)]
    assert list(certificate("out")["subjectAltName"]) == expected


def test_days_and_addresses_are_honoured(certs):
    certs(f"issue {WORKER} --out default")
    certs(f"issue {WORKER} --days 7 --host 10.0.0.1 --out week")
    assert (days_left("default"), days_left("week")) == (90, 7)
    assert ("IP Address", "10.0.0.1") in certificate("week")["subjectAltName"]


def test_stock_grpc_verifies_a_worker_by_its_dns_name(certs):
    certs("init ca")
    certs(f"issue --ca ca {WORKER} --out worker")
    certs("issue --ca ca --role client --tenant vision --out client")
    worker, client = contents("worker"), contents("client")
    who = grpc.unary_unary_rpc_method_handler(lambda _, call: call.peer_identities()[0])
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("t", {"Who": who})]
    )
    pair = (worker["tls.key"], worker["tls.crt"])
    port = server.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([pair], worker["ca.crt"], True)
    )
    server.start()
    credentials = grpc.ssl_channel_credentials(
        client["ca.crt"], client["tls.key"], client["tls.crt"]
    )

    def call(name):
        options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
            return channel.unary_unary("/t/Who")(b"")

    try:
        assert call("train.vision.rankwire") == b"spiffe://rankwire/tenant/vision/client"
        with pytest.raises(grpc.RpcError):
            call("other.vision.rankwire")
    finally:
        server.stop(None).wait()


def test_without_an_authority_the_secret_signs(certs):
    certs(f"issue {WORKER} --out file")
    secret = Path("config/rankwire/secret").read_text()
    certs(f"issue {WORKER} --out same", RANKWIRE_SECRET=secret, RANKWIRE_CERTS="ignored")
    certs(f"issue {WORKER} --out other", RANKWIRE_SECRET="x" * 32)
    assert certificate("file", seen_by="same")
    with pytest.raises(ssl.SSLCertVerificationError):
        certificate("file", seen_by="other")


def test_the_message_names_the_signer(certs):
    certs("init ca")
    assert "signed by the authority in ca" in certs("issue --ca ca --role admin --out one").stderr
    assert "signed by the secret" in certs("issue --role admin --out two").stderr


def test_only_keys_are_private(certs):
    certs("init deep/ca")
    certs(f"issue --ca deep/ca {WORKER} --out deep/out")
    modes = {str(path): path.stat().st_mode & 0o777 for path in Path("deep").glob("*/*")}
    assert modes == {
        "deep/ca/ca.crt": 0o644,
        "deep/ca/ca.key": 0o600,
        "deep/out/ca.crt": 0o644,
        "deep/out/tls.crt": 0o644,
        "deep/out/tls.key": 0o600,
    }


def test_an_authority_is_never_overwritten(certs):
    certs("init ca")
    certs(f"issue --ca ca {WORKER} --out out")
    before = contents("ca"), contents("out")
    assert "never replaced" in certs("init ca", status=1).stderr
    assert "out/ca.crt already exists" in certs("init out", status=1).stderr
    assert "holds an authority" in certs(f"issue {WORKER} --out ca", status=1).stderr
    assert (contents("ca"), contents("out")) == before


def test_a_renewal_keeps_the_identity_and_needs_its_authority(certs):
    certs("init ca")
    certs(f"issue --ca ca {WORKER} --out out")
    before = contents("out")
    assert "give --ca" in certs(f"issue {WORKER} --out out", status=1).stderr
    assert 'of job "train"' in certs("issue --ca ca --role admin --out out", status=1).stderr
    assert contents("out") == before


def test_a_script_with_crlf_names_the_same_folders(certs):
    certs("init ca\r")
    certs("issue --ca ca --role admin --out admin\r")
    assert sorted(path.name for path in Path().iterdir()) == ["admin", "ca"]


def test_renewals_at_once_leave_a_new_matching_pair(certs):
    certs(f"issue {WORKER} --out out")
    before = contents("out")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(certs, [f"issue {WORKER} --out out"] * 8))
    after = contents("out")
    assert after.keys() == before.keys()
    assert after["tls.key"] != before["tls.key"]
    assert certificate("out")


def test_during_a_rotation_both_authorities_are_trusted(certs):
    certs("init old")
    certs("init new")
    both = Path("old/ca.crt").read_text() + Path("new/ca.crt").read_text()
    for name in ("old", "new"):
        Path(name, "ca.crt").write_text(both)
        certs(f"issue --ca {name} {WORKER} --out by-{name}")
    assert certificate("by-new", seen_by="by-old")["issuer"] != certificate("by-old")["issuer"]


def test_a_bad_authority_or_secret_fails_and_writes_nothing(certs):
    line = f"issue {WORKER} --out out"
    assert "nowhere/ca.key: No such file" in certs(f"{line} --ca nowhere", status=1).stderr
    certs("init a")
    certs("init b")
    Path("b/ca.key").replace("a/ca.key")
    assert "a/ca.crt holds no authority" in certs(f"{line} --ca a", status=1).stderr
    assert "RANKWIRE_SECRET has 5" in certs(line, status=1, RANKWIRE_SECRET="short").stderr
    assert not Path("out").exists()


def listed(path):
    return re.findall(r"Serial Number: (\w+)", openssl("crl", "-in", path, "-noout", "-text"))


def test_revoke_extends_a_list_that_openssl_accepts_and_issue_copies(certs):
    certs("init ca")
    for name in ("folder", "file", "number", "kept"):
        certs(f"issue --ca ca {WORKER} --out {name}")
    certs("revoke --ca ca folder")
    number = serial_in("number").lower()
    certs(f"revoke file/tls.crt --ca ca --serial {':'.join(re.findall('..', number))} folder")
    assert listed("ca/ca.crl") == sorted(map(serial_in, ("folder", "file", "number")))
    assert openssl("crl", "-in", "ca/ca.crl", "-noout", "-crlnumber") == "crlNumber=0x02\n"
    verify = ("verify", "-x509_strict", "-crl_check", "-CAfile", "ca/ca.crt", "-CRLfile")
    openssl(*verify, "ca/ca.crl", "kept/tls.crt")
    with pytest.raises(AssertionError, match="certificate revoked"):
        openssl(*verify, "ca/ca.crl", "number/tls.crt")

    certs(f"issue --ca ca {WORKER} --out kept")
    first = Path("ca/ca.crl").read_text()
    assert Path("kept/ca.crl").read_text() == first
    certs("init next")
    certs("revoke --ca next --serial 1")
    for _ in range(2):
        certs(f"issue --ca next {WORKER} --out kept")
        assert Path("kept/ca.crl").read_text() == Path("next/ca.crl").read_text() + first


def test_a_revocation_that_could_not_hold_changes_nothing(certs, tmp_path):
    certs("init ca")
    certs(f"issue {WORKER} --out foreign")
    certs("revoke --ca ca --serial 5")
    cut = Path("ca/ca.crl").read_text()[:-40]
    assert "has not signed" in certs("revoke --ca ca foreign", status=1).stderr
    assert "the authority itself" in certs("revoke --ca ca ca/ca.crt", status=1).stderr
    assert "cannot read ca/tls.crt" in certs("revoke --ca ca ca", status=1).stderr
    assert "cannot read typo" in certs("revoke --ca ca --serial 6 typo", status=1).stderr
    assert listed("ca/ca.crl") == ["05"]
    Path("ca/ca.crl").write_text(cut)
    for line in ("revoke --ca ca --serial 6", f"issue --ca ca {WORKER} --out new"):
        assert "ca/ca.crl is damaged" in certs(line, status=1).stderr
    assert Path("ca/ca.crl").read_text() == cut

    limited = root(tmp_path).sign("/CN=a", "basicConstraints=CA:TRUE", "keyUsage=keyCertSign")
    mount(tmp_path / "limited", {"ca.crt": limited.certificate, "ca.key": limited.key})
    assert "cRLSign" in certs("revoke --ca limited --serial 6", status=1).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "init, issue or revoke"),
        ("renew", "init, issue or revoke"),
        ("init", "one folder"),
        ("init a b", "one folder"),
        ("issue --out o", "--role is required"),
        ("issue --role worker", "--out is required"),
        ("issue --out o --role boss", 'no role "boss"'),
        ("issue --out o --role admin --job j", "leave out"),
        ("issue --out o --role worker --job a/b", 'job name "a/b"'),
        ("issue --out o --role worker --job=", "--job is empty"),
        ("issue --out o --role worker --ca=", "--ca is empty"),
        ("issue --out o --role worker --days 0", "--days"),
        ("issue --out o --role worker --host a,URI:spiffe://x/admin", "neither a DNS name"),
        ("issue --out o --role worker --colour", "--colour"),
        ("issue --out o --role worker extra", '"extra"'),
        ("issue --out o --role", "--role"),
        ("revoke leaked", "the secret has signed cannot be revoked"),
        ("revoke --ca ca", "a certificate's file or folder"),
        ("revoke --ca ca --serial 12g4", "hexadecimal"),
    ],
)
def test_wrong_usage_names_its_cause_and_writes_nothing(certs, line, cause):
    done = certs(line, status=2)
    assert cause in done.stderr
    assert not done.stdout
    assert not list(Path().iterdir())


@pytest.mark.parametrize("line", ["--help", "init --help", "issue -h"])
def test_help_goes_to_standard_output(certs, line):
    assert certs(line).stdout.startswith("Usage: rankwire certs")
