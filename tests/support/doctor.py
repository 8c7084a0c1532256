"""Reading the report of `rankwire doctor`, and certificates for it to judge."""

import re

from support.certificates import openssl
from support.command import (
    assert_no_finding,
    succeed,
)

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

    def expect(self, level, topic, pattern):
        found = re.search(rf"^{level} +{topic} +.*{pattern}", self.text, re.MULTILINE)
        assert found, self.text
        return self


def address_of(bound):
    return f"127.0.0.1:{bound.getsockname()[1]}"


def issue(authority, folder, *flags):
    succeed("certs", "issue", "--ca", authority, *(flags or WORKER), "--out", folder)
    return folder


def sign_again(folder, authority, *flags):
    signer = ["-CA", authority / "ca.crt", "-CAkey", authority / "ca.key"]
    openssl("x509", "-in", folder / "tls.crt", *signer, *flags, "-out", folder / "new.crt")
    (folder / "new.crt").replace(folder / "tls.crt")
    return folder


def dated(first_year, last_year):
    return "-not_before", f"{first_year}0101000000Z", "-not_after", f"{last_year}0101000000Z"
