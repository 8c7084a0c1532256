"""Renewing a certificate under a running job."""

import socket
import ssl

import pytest
from support.command import WAIT_LIMIT, await_addresses, succeed, wait_until, worker


def presented_certificate(address, folder):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    context.set_alpn_protocols(["h2"])
    host, port = address.split(":")
    with (
        socket.create_connection((host, int(port)), WAIT_LIMIT) as plain,
        context.wrap_socket(plain, server_hostname="train.vision.rankwire") as tls,
    ):
        return tls.getpeercert(binary_form=True)


@pytest.mark.slow
def test_a_renewed_certificate_is_taken_up_and_no_call_fails(launch, tmp_path):
    certs = tmp_path / "certs"

    def issue():
        scope = ["--role", "worker", "--tenant", "vision", "--job", "train"]
        succeed("certs", "issue", "--ca", tmp_path / "ca", *scope, "--out", certs)
        return ssl.PEM_cert_to_DER_cert((certs / "tls.crt").read_text())

    succeed("certs", "init", tmp_path / "ca")
    old = issue()
    # Rank 0 first calls rank 2 after the renewal, so that connection uses the new certificates.
    script = ["start", "on 0 traffic 1", "address", "wait", "on 0 quiet", "on 0 call 2 whoami"]
    job = launch("-n", 3, "--certs", certs, *worker(*script, "shutdown"))
    addresses = await_addresses(job, 3)
    assert presented_certificate(addresses[1], certs) == old

    new = issue()
    assert new != old
    wait_until(lambda: all(presented_certificate(at, certs) == new for at in addresses))
    assert job.finish() == 0, job.output
    assert "[0] OK worker2\n" in job.output
