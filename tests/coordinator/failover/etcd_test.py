"""What etcd's faults and limits do to the coordinators."""

import signal

import pytest
from support.certificates import mount, root
from support.cluster import together
from support.command import free_addresses, rankwire, wait_until
from support.etcd import Etcd, Standbys

MIB = 1 << 20


def test_the_leading_member_of_three_is_killed_during_adds(cluster):
    etcd = Etcd(cluster, 3)
    first = etcd.leader()
    # The coordinators start with the first URL, so it is their own member too.
    etcd.urls = ",".join(etcd.clients[first:] + etcd.clients[:first])
    Standbys(cluster, etcd)
    workers = cluster.job("vision", "train", 2)
    for each in workers:
        each.do("aside count-until total end")
    wait_until(lambda: int(workers[0].do("add total 0")) > 20)
    etcd.members[first].kill()
    workers[0].do("put end 0")
    assert sum(map(int, together(workers, "outcome"))) == int(workers[0].do("add total 0"))
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}


def test_without_etcd_calls_go_on_and_writes_wait_or_say_why(cluster):
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd)
    first, second = cluster.job("vision", "train", 2, "set heartbeat_timeout=1 connect_timeout=1")
    leader = standbys.leader()
    first.do("traffic 1")
    etcd.members[0].signal(signal.SIGSTOP)
    first.do("aside add total 1")
    wait_until(lambda: "does not answer" in standbys.role(leader))

    def gives_the_cause():
        """A worker learns the cause once the coordinator has refused it."""
        failure = second.ask("get nothing 0.1")
        assert failure.startswith("DEADLINE_EXCEEDED")
        return f"it stands by, as etcd at {etcd.urls.removeprefix('http://')} does not" in failure

    wait_until(gives_the_cause)
    assert second.ask("barrier 0.1").startswith("DEADLINE_EXCEEDED")
    assert first.do("busy") == "yes"
    first.do("quiet")

    etcd.members[0].signal(signal.SIGCONT)
    assert first.do("outcome") == "1"
    # Until this is answered, the barrier that timed out may still take effect.
    assert second.do("add total 1") == "2"
    together([first, second], "barrier")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}


def test_the_lease_grows_and_shrinks_with_the_jobs(cluster):
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd, count=1)
    standbys.leader()

    def lease():
        (key,) = etcd.json("get", "/rankwire/leader")["kvs"]
        life = etcd.json("lease", "timetolive", f"{key['lease']:x}")["granted-ttl"]
        return key["create_revision"], life

    term, usual = lease()
    assert usual == 3
    cluster.worker("vision", "wide", 0, 3000).tell("start")
    wait_until(lambda: lease() == (term, 5))
    assert cluster.command("remove", "--tenant", "vision", "--job", "wide").returncode == 0
    wait_until(lambda: lease() == (term, 3))
    (worker,) = cluster.job("vision", "train", 1)
    assert worker.do("add total 1") == "1"


def test_a_slow_commit_costs_no_worker_its_place(cluster):
    """A worker sends no heartbeat before its Welcome, which waits for etcd."""
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd, "--audit-log", cluster.folder / "audit", count=1)
    (clock,) = cluster.job("speech", "clock", 1, "set connect_timeout=1 heartbeat_timeout=0.5")
    worker = cluster.worker("vision", "train")
    worker.do("set heartbeat_timeout=0.5")
    standbys.leader()
    etcd.members[0].signal(signal.SIGSTOP)
    worker.tell("start")
    wait_until(lambda: "vision" in (cluster.folder / "audit").read_text())
    assert clock.ask("get nothing 0.1").startswith("DEADLINE_EXCEEDED")
    etcd.members[0].signal(signal.SIGCONT)
    worker.result()
    assert worker.do("add total 1") == "1"


def test_writes_are_grouped_and_heartbeats_write_nothing(cluster):
    etcd = Etcd(cluster)
    Standbys(cluster, etcd, count=1)
    workers = cluster.job("vision", "train", 8, "set heartbeat_timeout=2")
    before = etcd.revision()
    together(workers, "barriers 20")
    assert etcd.revision() - before < 8 * 20 * 4 / 2

    def age():
        status = cluster.status("--tenant", "vision", "--job", "train")
        return status["workers"][0]["heartbeat_age"]

    before = etcd.revision()
    for _ in range(3):
        wait_until(lambda: age() > 0)
        wait_until(lambda: age() == 0)
    assert etcd.revision() == before


def test_a_small_etcd_is_never_filled_and_what_does_not_fit_is_refused(cluster):
    flags = [f"--quota-backend-bytes={48 * MIB}", "--max-request-bytes=100000", "--max-txn-ops=4"]
    standbys = Standbys(cluster, Etcd(cluster, flags=flags), config="etcd_quota = 48 MiB")
    workers = [cluster.job(tenant, "train")[0] for tenant in ("vision", "speech", "text")]
    refusal = workers[0].ask(f"put big {5 * MIB}")
    assert refusal.startswith("RESOURCE_EXHAUSTED")
    assert f"its share of etcd's database of {48 * MIB} (etcd_quota)" in refusal
    for each in workers[:2]:
        each.do(f"put big {3 * MIB}")
    refusal = workers[2].ask(f"put big {3 * MIB}")
    assert f"etcd's database is limited to {48 * MIB} bytes (etcd_quota)" in refusal

    for size in range(MIB // 2, MIB // 2 + 100):
        workers[2].do(f"put often {size}")
    leader = standbys.leader()
    assert standbys.each[leader].log.count("leading") == 1
    standbys.each[leader].process.terminate()
    assert workers[2].do("get often") == str(size)
    assert workers[0].do("get big") == str(3 * MIB)


SMALL_QUOTA = "etcd_quota = 16 MiB"


def write_past_a_compaction(worker):
    """Under SMALL_QUOTA. The answer to the last write comes after the attempt."""
    for _ in range(6):
        worker.do(f"put often {600 * 1024}")
    worker.do("add total 1")


def is_kept(etcd, revision):
    done = etcd.run("get", "nothing", "--rev", str(revision))
    assert done.returncode == 0 or b"has been compacted" in done.stderr, done.stderr
    return done.returncode == 0


def test_no_history_of_another_program_is_compacted(cluster):
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd, count=1, config=SMALL_QUOTA)
    (worker,) = cluster.job("vision", "train")
    # Before, among and after our keys; and one that only looks like a coordinator's.
    for key in ("/a", "/rankwire/notes", "/rankwire2/head", "/z/format"):
        before = etcd.revision()
        write_past_a_compaction(worker)
        assert not is_kept(etcd, before)

        etcd.ctl("put", key, "theirs")
        written = etcd.revision()
        if key == "/a":
            write_past_a_compaction(worker)
        etcd.ctl("del", key)
        write_past_a_compaction(worker)
        assert etcd.ctl("get", key, f"--rev={written}", "--print-value-only") == b"theirs\n"
        assert standbys.each[0].log.count(f'has the key "{key}" of another program') == 1
        etcd.ctl("compact", str(etcd.revision()))


def test_a_key_that_was_deleted_before_the_first_coordinator_keeps_its_history(cluster):
    etcd = Etcd(cluster)
    etcd.ctl("put", "/other", "theirs")
    etcd.ctl("del", "/other")
    Standbys(cluster, etcd, count=1, config=SMALL_QUOTA)
    write_past_a_compaction(cluster.job("vision", "train")[0])
    assert is_kept(etcd, 2)


def test_coordinators_of_other_prefixes_and_earlier_leaders_do_not_stop_compaction(cluster):
    etcd = Etcd(cluster, flags=["--max-txn-ops=3"])
    groups, workers = [], []
    for prefix in ("/gone", "/rankwire/inner", "/rankwire-b", "/rankwire"):
        groups.append(Standbys(cluster, etcd, "--etcd-prefix", prefix, count=1, config=SMALL_QUOTA))
        workers += cluster.job("vision", "train")
    groups[0].kill_leader()
    etcd.ctl("del", "--prefix", "/gone/")
    groups[-1].each[0].process.terminate()
    groups[-1].each[0].wait()
    groups[-1].start(0)
    for each in workers[1:]:
        each.do("add total 1")
    before = etcd.revision()
    write_past_a_compaction(workers[-1])
    assert not is_kept(etcd, before)
    assert [each.do("add total 0") for each in workers[1:]] == ["1", "1", "2"]


def test_a_full_database_is_named_with_its_remedy_and_loses_nothing(cluster):
    etcd = Etcd(cluster, flags=[f"--quota-backend-bytes={2 * MIB}"])
    standbys = Standbys(cluster, etcd, count=1)
    (worker,) = cluster.job("vision", "train")
    worker.do(f"aside put big {8 * MIB}")
    wait_until(lambda: "has filled its database" in standbys.role(0))
    assert "etcdctl alarm disarm" in cluster.command("status").stderr
    etcd.members[0].kill()
    etcd.flags = []
    etcd.start(0)
    wait_until(lambda: etcd.run("alarm", "disarm").returncode == 0)
    worker.do("outcome")
    assert worker.do("get big") == str(8 * MIB)


def test_etcd_over_mutual_tls(cluster, tmp_path):
    authority = root(tmp_path, "/CN=etcd authority")
    host = free_addresses(1)[0].partition(":")[0]
    names = f"subjectAltName=IP:{host}"
    certs = authority.sign("/CN=etcd", names, "extendedKeyUsage=serverAuth,clientAuth").mount(
        tmp_path / "etcd"
    )
    etcd = Etcd(cluster, certs=certs)
    files = authority.sign("/CN=rankwire", "extendedKeyUsage=clientAuth").files()
    ours = mount(tmp_path / "ours", files, modified=0)
    Standbys(cluster, etcd, "--etcd-certs", ours, count=1)
    assert cluster.job("vision", "train")[0].do("add total 2") == "2"

    stranger = root(tmp_path, "/CN=another").sign("/CN=x").mount(tmp_path / "stranger")
    (anonymous := tmp_path / "anonymous").mkdir()
    (anonymous / "ca.crt").write_text(authority.root)
    for flags, words in [
        (["--etcd", etcd.urls, "--etcd-certs", stranger], "accepts the files of --etcd-certs"),
        (["--etcd", etcd.urls, "--etcd-certs", anonymous], "accepts the files of --etcd-certs"),
        (["--etcd", etcd.urls.replace("https", "http")], "whether it wants https://"),
    ]:
        other = cluster.start(*flags).coordinator
        wait_until(lambda other=other: "standing by" in other.log)
        assert words in other.log


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--etcd", "127.0.0.1:1"], 2, "all like https://HOST:PORT"),
        (["--etcd", "http://127.0.0.1"], 2, "all like https://HOST:PORT"),
        (["--etcd", "http://127.0.0.1:1,https://127.0.0.1:1"], 2, "all like https://HOST:PORT"),
        (["--etcd", "http://127.0.0.1:1", "--etcd-certs", "x"], 2, "needs https://"),
        (["--etcd", "http://127.0.0.1:1", "--etcd-prefix", "/"], 2, "needs a name"),
        (["--etcd-prefix", "/x"], 2, "need --etcd"),
        (["--etcd", "https://127.0.0.1:1", "--etcd-certs", "/none"], 1, "/none/ca.crt"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, status, words):
    done = rankwire("coordinator", "--listen", "127.0.0.1:0", *flags)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def test_the_commands_find_the_leader_and_say_who_stands_by(cluster):
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd, "--etcd-prefix", "/ours/")
    leader = standbys.addresses[standbys.leader()]
    (standby,) = set(standbys.addresses) - {leader}
    assert etcd.ctl("get", "--print-value-only", "/ours/leader") == f"{leader}\n".encode()
    cluster.address = f"{free_addresses(1)[0]}, {standby},{leader}"
    cluster.job("vision", "train")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 1}}
    report = cluster.command("doctor", by=("worker", "vision", "train")).stdout
    assert f"{leader} leads: 1 job" in report
    assert f"{standby} answers, but it stands by, as {leader} leads" in report
    cluster.address = standby
    assert f"it stands by, as {leader} leads" in cluster.command("status").stderr


def test_a_list_of_coordinators_without_etcd_is_refused(cluster):
    cluster.start()
    cluster.address += "," + free_addresses(1)[0]
    assert "runs without --etcd" in cluster.worker("vision", "train").ask("start")
