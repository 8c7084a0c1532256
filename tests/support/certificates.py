"""Certificates made by the `openssl` command, and mounted as Kubernetes mounts a secret."""

import itertools
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

P256 = ("genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256")
WORKER = "spiffe://example.org/tenant/vision/job/train/worker"
BOTH_USAGES = "extendedKeyUsage=serverAuth,clientAuth"

_serials = itertools.count(1)


def openssl(*args, text=None):
    command = [Path(sys.prefix, "bin/openssl"), *map(str, args)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def serial_in(folder):
    return openssl("x509", "-noout", "-serial", "-in", Path(folder, "tls.crt")).strip()[7:]


@dataclass
class Holder:
    """A key and its certificate, as PEM. `chain` adds the intermediates."""

    folder: Path
    key: str
    certificate: str
    chain: str
    root: str

    def sign(self, subject, *extensions, key=None, end=None):
        """`end` is in seconds since 1970."""
        key = key or openssl(*P256)
        own_key, own_certificate = self.folder / "signer.key", self.folder / "signer.crt"
        own_key.write_text(self.key)
        own_certificate.write_text(self.certificate)
        signer = ["-CA", own_certificate, "-CAkey", own_key]
        made = _request(key, subject, extensions, signer, end)
        return Holder(self.folder, key, made, made + self.chain, self.root)

    def intermediate(self, subject, *extensions, **options):
        return self.sign(subject, *_AUTHORITY, *extensions, **options)

    def issue(self, uri=WORKER, *extensions, **options):
        names = f"subjectAltName=URI:{uri},DNS:train.vision.rankwire"
        return self.sign("/CN=process", names, BOTH_USAGES, *extensions, **options)

    def files(self, trusted=None):
        return {"ca.crt": trusted or self.root, "tls.crt": self.chain, "tls.key": self.key}

    def mount(self, folder, trusted=None):
        return mount(folder, self.files(trusted))


_AUTHORITY = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign")


def _request(key, subject, extensions, signer, end):
    def date(seconds):
        return time.strftime("%Y%m%d%H%M%SZ", time.gmtime(seconds))

    now = time.time()
    return openssl(
        *("req", "-x509", "-config", "/dev/null", "-key", "/dev/stdin", "-subj", subject),
        *("-set_serial", next(_serials), *signer),
        *("-not_before", date(now - 3600), "-not_after", date(end or now + 86400)),
        *(word for extension in extensions for word in ("-addext", extension)),
        text=key,
    )


def root(folder, subject="/CN=root", *extensions, key=None):
    key = key or openssl(*P256)
    made = _request(key, subject, (*_AUTHORITY, *extensions), [], None)
    return Holder(folder, key, made, "", made)


def mount(folder, files, modified=None):
    """Each file is a link through `..data`, which one rename points at the new set."""
    version = folder / f"..version-{next(_serials)}"
    version.mkdir(parents=True)
    data = folder / "..data"
    for name, text in files.items():
        (version / name).write_bytes(text.encode())
        if modified is not None:
            os.utime(version / name, (modified, modified))
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    stale = list(data.resolve().iterdir()) if data.exists() else []
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(data)
    for file in stale:
        file.unlink()
    return folder
