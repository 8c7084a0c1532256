"""`rankwire coordinator`, its configuration file, and the other commands against it."""

import json
import re

import pytest
from support.cluster import Cluster
from support.command import binary, rankwire, wait_until, without_wait_logs

CONFIG = """\
connections = 100
keep_ended = 1.5

[tenant own]
workers = 5

[tenant heir]
store_bytes = 2 GiB

[defaults]
workers = 7
"""


def workers_quota(cluster, tenant):
    error = cluster.worker(tenant, "train", 0, 5000).ask("start")
    return int(re.search(r'quota workers of tenant "\w+" is (\d+)', error)[1])


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        "\ufeff" + CONFIG.replace("\n", "\r\n").replace(" ", "\xa0").rstrip(),
        "; quotas\n" + CONFIG.replace("\n", " \t# why\n\t").replace("[", "[ ").replace(" = ", "="),
    ],
    ids=["clean", "windows", "spaces-and-comments"],
)
def test_a_tenant_inherits_the_defaults_wherever_they_stand(cluster, text):
    cluster.start(config=text)
    assert [workers_quota(cluster, each) for each in ("own", "heir", "unlisted")] == [5, 7, 7]


def test_a_worker_says_whom_it_waits_for_and_nothing_else(cluster):
    cluster.start()
    first, second = (cluster.worker("vision", "train", rank, 2) for rank in (0, 1))
    for command, doing in (("start", 'join job "train"'), ("regroup", "regroup")):
        first.tell(command)
        wait_until(lambda doing=doing: re.search(f"waiting to {doing}: .*rank 1.*\n", first.log))
        second.do(command)
        first.result()
    assert without_wait_logs(first.log) == ""


def test_without_a_file_there_are_quotas_all_the_same(cluster):
    assert workers_quota(cluster.start(), "any") == 4096


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (b"conections = 5", 1, 'no setting "conections": use connections, keep_ended, etcd_'),
        (b"[defaults]\r\n\r\njob = 5", 3, 'no quota "job": use jobs, workers, store_bytes,'),
        (b"[default]", 1, "no section [default]: write [defaults] or [tenant NAME]"),
        (b"[tenant]", 1, "no section [tenant]"),
        (b"[tenant a", 1, "does not end with ]"),
        (b"[tenant a/b]", 1, '"a/b"'),
        (b"[tenant a]\n[tenant b]\n[tenant  a]", 3, "appears twice: merge"),
        (b"[defaults]\n[defaults]", 2, "appears twice: merge"),
        (b"[defaults]\njobs = 1\njobs = 2", 3, "jobs is set twice: remove one"),
        (b"keep_ended = 1\nkeep_ended = 2", 2, "keep_ended is set twice"),
        (b"jobs = 1", 1, "move it under [defaults]"),
        (b"[defaults]\nkeep_ended = 1", 2, "move it above the first section"),
        (b"[defaults]\njobs: 1", 2, "write NAME = VALUE"),
        (b"[defaults]\njobs =", 2, 'jobs is "": use a whole number'),
        (b"[defaults]\njobs = 0", 2, 'jobs is "0": use at least 1'),
        (b"[defaults]\njobs = -1", 2, "use a whole number"),
        (b"[defaults]\njobs = 1,000", 2, "in digits alone"),
        (b"[defaults]\njobs = 1 KiB", 2, "in digits alone"),
        (b"[defaults]\nstore_bytes = 5 MB", 2, "KiB, MiB or GiB"),
        (b"[defaults]\nstore_bytes = 1.5 GiB", 2, "a whole number of bytes"),
        (b"[defaults]\nstore_bytes = 17179869184 GiB", 2, "too large"),
        (b"[defaults]\nbytes_in_flight = 512", 2, "at least 32 KiB; a number without a unit"),
        (b"[defaults]\nstore_bytes = 256", 2, "at least 4 KiB; a number without a unit"),
        (b"connections = 4294967297", 1, "too large"),
        (b"keep_ended = 5m", 1, "seconds above 0, without a unit"),
        (b"keep_ended = 0", 1, "seconds above 0"),
        (b"\x1b[2J = 1", 1, '"\\x1b[2J"'),
        (b"x" * 2000, 1, "over 1024 bytes"),
        (CONFIG.encode("utf-16"), 1, "save the file as UTF-8"),
    ],
    ids=lambda value: repr(value)[:32],
)
def test_a_mistake_in_the_file_is_named_with_its_line_and_remedy(tmp_path, text, line, message):
    file = tmp_path / "quotas.ini"
    file.write_bytes(text)
    done = rankwire("coordinator", "--listen", "127.0.0.1:0", "--config", file)
    assert done.returncode == 1
    assert done.stderr.startswith(f"rankwire: {file}, line {line}: ")
    assert message in done.stderr


def test_what_keeps_the_coordinator_from_starting_is_named(cluster):
    cluster.start()
    (cluster.folder / "many.ini").write_text("connections = 2147483647")
    for flags, message in [
        (["--config", cluster.folder / "many.ini"], "the hard limit on descriptors"),
        (["--config", cluster.folder / "absent"], "No such file"),
        (["--config", cluster.folder], "Is a directory"),
        (["--config", "/dev/zero"], "over 1 MiB"),
        (cluster.flags("worker", "vision"), "--role coordinator"),
        (["--listen", cluster.address], "the port is taken"),
    ]:
        done = rankwire("coordinator", "--listen", "127.0.0.1:0", *flags)
        assert done.returncode == 1
        assert message in done.stderr


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
def test_a_port_alone_is_said_to_lack_its_host(flag):
    done = rankwire("coordinator", "--listen", "127.0.0.1:0", flag, "9400")
    assert done.returncode != 0
    assert "the host is missing" in done.stderr


def test_the_start_shows_the_trust_the_tenants_and_too_few_calls(cluster, tmp_path):
    log = cluster.start(config="[tenant visoin]\nworkers = 20000").coordinator.log
    assert f"trusting the authority in {cluster.certs('coordinator')}" in log
    assert 'tenant "visoin" has quotas' in log
    assert re.findall(r"warning: (.*) has workers = 20000", log) == ["[tenant visoin]"]
    assert "[defaults]" not in log
    (tmp_path / "secret").mkdir()
    with Cluster(tmp_path / "secret", secret=True) as forgetful:
        assert "trusting the secret" in forgetful.start().coordinator.log


def test_status_lists_the_jobs_unless_exactly_one_matches(cluster):
    cluster.start()
    assert cluster.status() == {"jobs": []}
    cluster.job("vision", "train", 2)
    assert len(cluster.status()["workers"]) == 2
    cluster.job("vision", "serve")
    cluster.job("speech", "train")
    assert cluster.command("status").stdout.splitlines() == [
        "3 jobs",
        "TENANT  JOB    GENERATION  WORKERS",
        "speech  train  1           1 RUNNING",
        "vision  serve  1           1 RUNNING",
        "vision  train  1           2 RUNNING",
    ]
    assert [job["tenant"] for job in cluster.status("--job", "train")["jobs"]] == [
        "speech",
        "vision",
    ]
    assert cluster.status("--tenant", "speech")["job"] == "train"
    assert len(cluster.status("--tenant", "vision", "--job", "train")["workers"]) == 2
    assert cluster.status(by=("observer", "vision", "serve"))["job"] == "serve"
    missing = cluster.command("status", "--job", "absent")
    assert missing.returncode == 1
    assert 'there is no job "absent"' in missing.stderr


def test_a_watch_follows_the_list_and_one_of_a_job_ends_with_it(cluster):
    cluster.start()
    command = [binary("cli/rankwire"), "status", "--watch", "--json", *cluster.flags("admin")]
    command += ["--coordinator", cluster.address]
    everything = cluster.spawn([*command, "--list"])
    assert json.loads(everything.read_line()) == {"jobs": []}
    cluster.job("vision", "train")
    one = cluster.spawn([*command, "--job", "train"])
    assert json.loads(one.read_line())["tenant"] == "vision"
    while not json.loads(everything.read_line())["jobs"]:
        pass
    assert cluster.command("remove", "--tenant", "vision", "--job", "train").returncode == 0
    assert one.wait() == 0
    assert "is gone" in one.log


def test_call_finds_the_job_that_a_tenants_certificate_does_not_name(cluster):
    cluster.start()
    client = ("client", "vision")
    cluster.job("vision", "train")
    assert cluster.command("call", 0, "whoami", by=client).stdout == "worker0"
    cluster.job("vision", "serve", 1, "set name=server")
    assert "name the job" in cluster.command("call", 0, "whoami", by=client).stderr
    assert cluster.command("call", "--job", "serve", 0, "whoami", by=client).stdout == "server"


@pytest.mark.parametrize(
    ("flags", "finding"), [([], "0 jobs"), (["--job", "train"], 'job "train" has not started')]
)
def test_doctor_finds_a_coordinator_without_the_job_healthy(cluster, flags, finding):
    done = cluster.start().command("doctor", *flags, by=("worker", "vision"))
    assert re.search(rf"ok +coordinator +{cluster.address} answers: {finding}", done.stdout)
