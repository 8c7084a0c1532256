"""Certificates as operators have them run real jobs, and bad ones are named."""

import re
import time

import pytest
from support.certificates import BOTH_USAGES, P256, WORKER, mount, openssl, root
from support.cluster import Cluster
from support.command import rankwire, worker

ACCOUNT = "spiffe://cluster.local/ns/vision/sa/trainer"


@pytest.fixture(scope="module")
def rsa():
    return openssl("genrsa", "-traditional", 2048)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return root(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return root(tmp_path_factory.mktemp("theirs"))


def assert_runs(certs, job):
    """`job` is the certificate's, which is empty if it holds in any."""
    program = worker("start", "on 0 call 1 caller", "shutdown")
    done = rankwire("run", "-n", 2, "--certs", certs, *program)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"[0] OK vision/{job}/worker/worker0\n" in done.stdout


@pytest.mark.parametrize("label", ["RSA PRIVATE KEY", "EC PRIVATE KEY", "PRIVATE KEY"])
def test_cert_managers_shape_with_each_key_encoding(tmp_path, ours, rsa, label):
    """No subject, and by default no extended usage."""
    key = {
        "RSA PRIVATE KEY": lambda: rsa,
        "EC PRIVATE KEY": lambda: openssl("ecparam", "-name", "prime256v1", "-genkey", "-noout"),
        "PRIVATE KEY": lambda: openssl("pkey", text=rsa),
    }[label]()
    assert key.startswith(f"-----BEGIN {label}-----")
    leaf = ours.sign(
        "/",
        f"subjectAltName=critical,URI:{ACCOUNT}",
        "keyUsage=critical,digitalSignature,keyEncipherment",
        "basicConstraints=critical,CA:FALSE",
        key=key,
    )
    assert_runs(leaf.mount(tmp_path / "certs"), job="")


def test_spires_shape_with_an_intermediate_and_several_roots(tmp_path, ours, theirs, rsa):
    domain = "subjectAltName=URI:spiffe://cluster.local"
    top = root(tmp_path, "/C=US/O=SPIFFE", domain, key=rsa)
    leaf = top.intermediate("/C=US/O=SPIFFE/serialNumber=7", domain).sign(
        "/C=US/O=SPIRE",
        f"subjectAltName=URI:{ACCOUNT}",
        "keyUsage=critical,digitalSignature,keyEncipherment,keyAgreement",
        "basicConstraints=critical,CA:FALSE",
        BOTH_USAGES,
    )
    assert_runs(leaf.mount(tmp_path / "certs", ours.root + top.root + theirs.root), job="")


def test_p384_throughout_a_chain_of_two_intermediates_and_its_root(tmp_path):
    def key():
        # This form starts with a block of EC PARAMETERS.
        return openssl("ecparam", "-name", "secp384r1", "-genkey")

    top = root(tmp_path, key=key())
    leaf = top.intermediate("/CN=a", key=key()).intermediate("/CN=b", key=key()).issue(key=key())
    files = {**leaf.files(), "tls.crt": leaf.chain + top.root}
    assert_runs(mount(tmp_path / "certs", files), job="train")


def test_a_curve_that_tls_cannot_use_is_refused_at_the_start(tmp_path, ours):
    leaf = ours.issue(key=openssl("ecparam", "-name", "secp256k1", "-genkey"))
    done = rankwire("run", "-n", 1, "--certs", leaf.mount(tmp_path / "certs"), "true")
    assert "tls.key is on the curve secp256k1, which TLS 1.3 cannot use" in done.stderr


def described(text):
    blocks = re.findall(r"-----BEGIN.*?END.*?-----\n", text, re.DOTALL)
    kind = "pkey" if "PRIVATE" in text else "x509"
    return "".join(openssl(kind, "-text", text=block) for block in blocks)


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(), id="notepad"),
        pytest.param(described, id="text-around-the-blocks"),
    ],
)
def test_files_as_people_save_them(tmp_path, ours, theirs, save):
    files = ours.intermediate("/CN=middle").issue().files(ours.root + theirs.root)
    saved = {name: save(text) for name, text in files.items()}
    assert_runs(mount(tmp_path / "certs", saved), job="train")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, ours):
    with Cluster(tmp_path_factory.mktemp("cluster"), secret=True) as made:
        certs = ours.issue("spiffe://example.org/coordinator").mount(made.folder / "certs")
        yield made.start("--certs", certs)


def assert_named(cluster, cause, env):
    """By a worker that joins, by `status` and by `doctor`."""
    place = {"RANKWIRE_COORDINATOR": cluster.address, "RANKWIRE_JOB": "train", **env}
    assert re.search(cause, cluster.worker("vision", "train", env=env).ask("start"))
    for command in ("status", "doctor"):
        done = rankwire(command, env=place)
        assert done.returncode != 0
        assert re.search(cause, done.stdout + done.stderr), done.stdout + done.stderr


BAD_FOLDERS = {
    "from a different authority": lambda ours, theirs: theirs.issue().files(),
    "rejects our certificate.*does not trust our authority": lambda ours, theirs: (
        theirs.issue().files(ours.root + theirs.root)
    ),
    "tls.crt expired on 2": lambda ours, _: ours.issue(end=time.time() - 60).files(),
    "tls.key does not match": lambda ours, _: {**ours.issue().files(), "tls.key": openssl(*P256)},
    "is no Rankwire identity": lambda ours, _: ours.issue("spiffe://example.org/web").files(),
}


@pytest.mark.parametrize("cause", BAD_FOLDERS)
def test_a_bad_folder_is_named(cluster, tmp_path, ours, theirs, cause):
    certs = mount(tmp_path / "certs", BAD_FOLDERS[cause](ours, theirs))
    assert_named(cluster, cause, {"RANKWIRE_CERTS": str(certs)})


def test_a_plaintext_caller_is_told(cluster):
    assert_named(cluster, "speaks TLS, which is off here", {"RANKWIRE_INSECURE": "1"})


def test_a_plaintext_coordinator_is_named(tmp_path, ours):
    certs = ours.issue(WORKER).mount(tmp_path / "certs")
    with Cluster(tmp_path, secret=True) as plain:
        plain.start("--insecure")
        assert_named(plain, "does not speak TLS", {"RANKWIRE_CERTS": str(certs)})
