"""A real etcd, and coordinators that share it. All are processes of a `Cluster`."""

import functools
import json
import re
import subprocess

from support.command import WAIT_LIMIT, free_addresses, tool, wait_until


@functools.cache
def _program(name):
    return f"{tool('etcd')}/bin/{name}"


class Etcd:
    """`certs` is a folder with the files of a server that demands a certificate."""

    def __init__(self, cluster, size=1, flags=(), certs=None):
        addresses = free_addresses(2 * size)
        self._cluster, self.flags, self._trust = cluster, [*flags], []
        self.clients = [f"{'https' if certs else 'http'}://{each}" for each in addresses[:size]]
        self._peers = [f"http://{each}" for each in addresses[size:]]
        self.urls = ",".join(self.clients)
        if certs:
            ca, crt, key = (certs / name for name in ("ca.crt", "tls.crt", "tls.key"))
            self.flags += ["--client-cert-auth", "--trusted-ca-file", ca]
            self.flags += ["--cert-file", crt, "--key-file", key]
            self._trust = ["--cacert", ca, "--cert", crt, "--key", key]
        self.members = [self.start(index) for index in range(size)]
        wait_until(lambda: self.run("endpoint", "health").returncode == 0)

    def start(self, index):
        everyone = ",".join(f"m{number}={url}" for number, url in enumerate(self._peers))
        settings = {
            "name": f"m{index}",
            "data-dir": self._cluster.folder / f"etcd-{index}",
            "listen-client-urls": self.clients[index],
            "advertise-client-urls": self.clients[index],
            "listen-peer-urls": self._peers[index],
            "initial-advertise-peer-urls": self._peers[index],
            "initial-cluster": everyone,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return self._cluster.spawn([_program("etcd"), *flags, *self.flags])

    def run(self, *args, **options):
        command = [_program("etcdctl"), "--endpoints", self.urls, *self._trust, *args]
        return subprocess.run(
            command, env={}, capture_output=True, timeout=WAIT_LIMIT, check=False, **options
        )

    def ctl(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *args):
        return json.loads(self.ctl("--write-out=json", *args))

    def revision(self):
        return self.json("get", "nothing")["header"]["revision"]

    def leader(self):
        """The index of the member that leads etcd itself."""
        states = [each["Status"] for each in self.json("endpoint", "status")]
        return [each["header"]["member_id"] == each["leader"] for each in states].index(True)


class Standbys:
    """Coordinators, by their index. They become the cluster's."""

    def __init__(self, cluster, etcd, *flags, count=2, config=None):
        self._cluster, self._config = cluster, config
        self._flags = ["--etcd", etcd.urls, *flags]
        self.etcd = etcd
        self.addresses = free_addresses(count)
        self.each = [None] * count
        for index in range(count):
            self.start(index)

    def start(self, index, *flags):
        self._cluster.start(*self._flags, *flags, config=self._config, listen=self.addresses[index])
        self._cluster.address = ",".join(self.addresses)
        self.each[index] = self._cluster.coordinator
        return self.each[index]

    def role(self, index):
        """The last thing that it has said of that, or None if it has ended."""
        said = re.findall(r"rankwire: (leading|standing by.*)\n", self.each[index].log)
        return said[-1] if said and self.each[index].process.poll() is None else None

    def leader(self, besides=None):
        """Waits for one."""
        others = [index for index in range(len(self.each)) if index != besides]
        return wait_until(lambda: [i for i in others if self.role(i) == "leading"])[0]

    def kill_leader(self):
        """Returns its index."""
        index = self.leader()
        self.each[index].kill()
        return index
