"""The examples of docs/deployment.md. Slurm, Kubernetes, cert-manager and SPIRE do not run."""

import json
import re
import shlex

from support import certificates
from support.command import wait_until
from support.manual import shown

PAGE = "docs/deployment.md"

# A double of srun: TASKS copies on this host, with the variables of a step.
SRUN = """#!/bin/bash
export SLURM_JOB_ID=71 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=$TASKS
for ((rank = 0; rank < TASKS; rank++)); do
  SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" & pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid" || exit; done
"""


def write(terminal, path, text):
    file = terminal.folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def await_completion(terminal, workers, flags=""):
    """Returns the tenant and the name of the coordinator's only job."""

    def completed():
        (job,) = json.loads(terminal.enter(f"rankwire status --list --json {flags}"))["jobs"]
        return job["states"]["COMPLETED"] == workers and (job["tenant"], job["job"])

    return wait_until(completed)


def items(manifest, key):
    (listed,) = re.findall(rf"\b{key}: \[(.*?)\]", manifest, re.DOTALL)
    return [item.strip().strip('"') for item in listed.split(",")]


def mount_certificate(terminal, authority, manifest):
    """As cert-manager would issue the manifest's Certificate, and where its pod has it."""
    secret = re.findall(r"secretName: ([\w-]+)", manifest)
    assert secret == [secret[0]] * 2
    assert {"server auth", "client auth"} <= set(items(manifest, "usages"))
    names = [f"URI:{uri}" for uri in items(manifest, "uris")]
    names += [f"DNS:{name}" for name in items(manifest, "dnsNames")]
    holder = authority.sign(
        "/", f"subjectAltName=critical,{','.join(names)}", certificates.BOTH_USAGES
    )
    (path,) = re.findall(r"name: certs, mountPath: /(\w+)", manifest)
    return holder.mount(terminal.folder / path)


@shown(PAGE, block="--listen 127.0.0.1:29777 &")
def test_one_machine(terminal, block):
    assert "hello, worker1\n" in terminal.enter(block)
    assert await_completion(terminal, 2) == ("default", "train")


@shown(PAGE, setup="certs init ca", batch="#SBATCH", config="[defaults]")
def test_slurm(terminal, setup, batch, config):
    write(terminal, "etc/rankwire/coordinator.ini", config)
    (terminal.folder / "var/log").mkdir(parents=True)
    write(terminal, "bin/srun", SRUN).chmod(0o755)
    terminal.path.insert(0, terminal.folder / "bin")
    assert 'tenant "vision" has quotas' in terminal.serve(setup).log

    nodes, each = map(int, re.search(r"--nodes=(\d+) --ntasks-per-node=(\d+)", batch).groups())
    assert terminal.enter(batch, TASKS=str(nodes * each)).count("hello, ") == nodes * each
    admin = "--certs /etc/rankwire/admin"
    assert await_completion(terminal, nodes * each, admin) == ("vision", "71-0")
    wait_until(lambda: '"joined"' in (terminal.folder / "var/log/rankwire.jsonl").read_text())


@shown(PAGE, service="kind: Deployment", job="kind: Job", config="[defaults]")
def test_kubernetes(terminal, service, job, config):
    authority = certificates.root(terminal.folder)
    mount_certificate(terminal, authority, service)
    write(terminal, "config/coordinator.ini", config)
    # Each pod has a /certs of its own.
    (terminal.folder / "certs").rename(terminal.folder / "own")
    command = shlex.join(items(service, "command")).replace("=/certs", "=own")
    (port,) = set(re.findall(r"\bport: (\d+)", service))
    assert f":{port}\n" in terminal.serve(command).log

    mount_certificate(terminal, authority, job)
    variables = re.findall(r'name: (\w+), value: "?([^"}]+)', job)
    variables = {name: terminal.place(value) for name, value in variables}
    (index,) = re.findall(r"name: (\w+)\n +valueFrom", job)
    (count,) = set(map(int, re.findall(r"(?:completions|parallelism): (\d+)", job)))
    command = shlex.join(items(job, "command"))
    pods = [terminal.begin(command, **variables, **{index: str(rank)}) for rank in range(count)]
    assert [pod.wait() for pod in pods] == [0] * count, pods[0].log
    assert await_completion(terminal, count, "--certs /certs") == ("vision", "train")


@shown(PAGE, block="svid_file_name")
def test_spire(terminal, block):
    settings = dict(re.findall(r'(\w+) = "(.*)"', block))
    svid = certificates.root(terminal.folder).issue("spiffe://example.org/ns/vision/sa/trainer")
    files = {"svid": svid.chain, "svid_key": svid.key, "svid_bundle": svid.root}
    for kind, text in files.items():
        write(terminal, f".{settings['cert_dir']}/{settings[f'{kind}_file_name']}", text)
    assert "[1] hello, worker1\n" in terminal.enter("rankwire run -n 2 --certs /certs ./train")
