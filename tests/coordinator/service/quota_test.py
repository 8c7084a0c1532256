"""Past a quota, that tenant alone is refused, loses nothing, and gets back what it frees."""

import re
import socket
import urllib.request

from support.cluster import together
from support.command import WAIT_LIMIT, binary, wait_until

KIB, MIB = 1 << 10, 1 << 20


class Tenants:
    """The tenant `small` has the given quotas, and `large` the defaults."""

    def __init__(self, cluster, **quotas):
        lines = "".join(f"{name} = {limit}\n" for name, limit in quotas.items())
        with socket.socket() as holder:
            # While it is bound, nobody who asks for any port is given this one.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._metrics = f"127.0.0.1:{holder.getsockname()[1]}"
            cluster.start("--metrics", self._metrics, config=f"[tenant small]\n{lines}")
        self._cluster = cluster

    def job(self, tenant="small", name="train", size=1):
        return self._cluster.job(
            tenant, name, size, program=[binary("tests/coordinator/service/quota_worker")]
        )

    def used(self, quota):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}/metrics", timeout=WAIT_LIMIT) as page:
            pattern = rf'quota_used{{tenant="small",quota="{quota}"}} (\d+)'
            return int(re.search(pattern, page.read().decode())[1])

    def await_used(self, quota, amount):
        wait_until(lambda: self.used(quota) == amount)


def assert_over_quota(answer, quota):
    assert answer.startswith("RESOURCE_EXHAUSTED"), answer
    assert f'the quota {quota} of tenant "small"' in answer
    assert "ask the coordinator's operator" in answer


def test_jobs(cluster):
    tenants = Tenants(cluster, jobs=1)
    (first,) = tenants.job()
    assert_over_quota(cluster.worker("small", "second").ask("start"), "jobs")
    tenants.job("large")
    tenants.job("large", "second")
    first.do("shutdown")
    tenants.job(name="second")
    assert list(cluster.jobs("--tenant", "small")) == ["small/second"]


def test_workers(cluster):
    tenants = Tenants(cluster, workers=2)
    assert_over_quota(cluster.worker("small", "wide", 0, 3).ask("start"), "workers")
    pair = tenants.job(size=2)
    assert_over_quota(cluster.worker("small", "second").ask("start"), "workers")
    late = cluster.worker("small", "train", 2, 3, env={"RANKWIRE_JOIN_RUNNING": "1"})
    assert_over_quota(late.ask("start"), "workers")
    tenants.job("large", size=3)
    together(pair, "shutdown")
    tenants.job(name="second")
    assert tenants.used("workers") == 1


def test_store_bytes_by_every_operation_that_grows_the_store(cluster):
    tenants = Tenants(cluster, store_bytes="64 KiB")
    (small,), (large,) = tenants.job(), tenants.job("large")
    small.do("put kept 1000")
    small.do("add count 9")
    small.do("push queue 10")
    small.do("put filler 0")
    filler = 64 * KIB - tenants.used("store_bytes")
    small.do(f"put filler {filler}")
    growing = ["put new 1", "put kept 1001", "append kept 1", "append other 1", "add sum 1"]
    growing += ["swap kept 1001 1002", "swap absent 0 1", "push queue 1", "put-many 2"]
    for command in [*growing, "add count 1"]:
        assert_over_quota(small.ask(command), "store_bytes")
    large.do(f"put filler {MIB}")

    assert tenants.used("store_bytes") == 64 * KIB
    assert small.do("keys") == "3"
    assert small.do("get-all kept filler") == str(1000 + filler)
    assert small.do("add count -1") == "8"
    small.do("put kept 1000")
    assert small.do("pop queue") == "10"
    small.do("delete filler")
    for command in growing:
        small.do(command)
    small.do("shutdown")
    tenants.await_used("store_bytes", 0)


def test_a_tenants_jobs_share_its_quota(cluster):
    tenants = Tenants(cluster, store_bytes="64 KiB")
    (first,), (second,) = tenants.job(), tenants.job(name="second")
    first.do("put key 40000")
    assert_over_quota(second.ask("put key 40000"), "store_bytes")
    assert cluster.command("remove", "--tenant", "small", "--job", "train").returncode == 0
    second.do("put key 40000")


def test_waiting_requests(cluster):
    tenants = Tenants(cluster, waiting_requests=2)
    (small, _), (large,) = tenants.job(size=2), tenants.job("large")
    small.do("aside get key")
    small.do("aside pop queue")
    tenants.await_used("waiting_requests", 2)
    for command in ("get other", "pop other", "barrier", "gather"):
        assert_over_quota(small.ask(command), "waiting_requests")
    assert large.ask("pop other 0.01").startswith("DEADLINE_EXCEEDED")

    small.do("put key 3")
    small.do("push queue 4")
    assert [small.do("outcome"), small.do("outcome")] == ["4", "3"]
    for command in ("pop other 0.01", "barrier 0.01"):
        assert small.ask(command).startswith("DEADLINE_EXCEEDED")
    tenants.await_used("waiting_requests", 0)


def test_bytes_in_flight_of_a_set_a_get_and_a_gather(cluster):
    tenants = Tenants(cluster, bytes_in_flight="1 MiB")
    (small, other), (large,) = tenants.job(size=2), tenants.job("large")
    for key in "abc":
        small.do(f"put {key} {400 * KIB}")
    for command in (f"put a {2 * MIB}", "get-all a b c", f"share {MIB}"):
        assert_over_quota(small.ask(command), "bytes_in_flight")
    assert_over_quota(failure := other.ask("share 1"), "bytes_in_flight")
    assert "rank 0 could not take part" in failure
    large.do(f"put a {2 * MIB}")
    assert large.do("get a") == str(2 * MIB)

    small.do(f"aside share {700 * KIB}")
    tenants.await_used("waiting_requests", 1)
    assert_over_quota(other.ask(f"share {700 * KIB}"), "bytes_in_flight")
    assert_over_quota(failure := small.ask("outcome"), "bytes_in_flight")
    assert "rank 1 could not take part" in failure
    assert together([small, other], "share 1") == ["2", "2"]
    # A larger value does not pass through the coordinator.
    assert together([small, other], f"share {2 * MIB}") == [str(4 * MIB)] * 2
    wait_until(lambda: tenants.used("bytes_in_flight") < 128 * KIB)
    assert small.do("get-all a b") == str(800 * KIB)


def test_a_worker_that_reads_its_answers_can_fetch_more_than_the_quota_in_a_row(cluster):
    (small,) = Tenants(cluster, bytes_in_flight="1 MiB").job()
    small.do(f"put key {100 * KIB}")
    small.do(f"put little {20 * KIB}")
    for _ in range(20):
        assert small.do("get key") == str(100 * KIB)
    for _ in range(100):
        assert small.do("get little") == str(20 * KIB)


def test_snapshots_are_charged_for_their_names_and_holders_and_not_their_bytes(cluster):
    tenants = Tenants(cluster, store_bytes=4096)
    first, second, third = tenants.job(size=3)
    first.do("put ballast 0")
    first.do(f"put ballast {2048 - tenants.used('store_bytes')}")
    first.do(f"publish weights {2 * MIB}")
    assert second.do("fetch weights") == f"1 {2 * MIB}"
    assert_over_quota(third.ask("fetch weights"), "store_bytes")
    assert_over_quota(first.ask("publish other 1"), "store_bytes")
    assert_over_quota(first.ask(f"share {2 * MIB}"), "store_bytes")
    for other in (second, third):
        assert "rank 0 could not take part" in other.ask("share 1")

    # There is room for the value's name and its publisher, and for no fetcher.
    first.do("unpublish weights")
    first.tell(f"share {2 * MIB}")
    second.tell("share 1")
    for answer in (third.ask("share 1"), second.read_line(), first.read_line()):
        assert_over_quota(answer, "store_bytes")
    assert together([first, second, third], "share 1") == ["3"] * 3
    assert first.do("publish weights 5") == "2"
    assert third.do("fetch weights") == "2 5"
    together([first, second, third], "shutdown")
    tenants.await_used("store_bytes", 0)


def test_open_calls(cluster):
    tenants = Tenants(cluster, open_calls=2)
    (first,), (second,) = tenants.job(), tenants.job(name="second")
    assert_over_quota(cluster.worker("small", "third").ask("start"), "open_calls")
    refusal = cluster.command("status", by=("observer", "small"))
    assert 'the quota open_calls of tenant "small"' in refusal.stderr
    tenants.job("large", size=3)
    assert first.do("add steps 1") == "1"
    second.do("shutdown")
    tenants.await_used("open_calls", 1)
    tenants.job(name="third")


def test_a_large_request_without_room_for_its_call_is_refused_and_has_no_effect(cluster):
    tenants = Tenants(cluster, open_calls=2)
    (first,), (second,) = tenants.job(), tenants.job(name="second")
    assert_over_quota(first.ask(f"put refused {MIB}"), "open_calls")
    second.do("shutdown")
    wait_until(lambda: first.ask(f"put kept {MIB}") == "OK")
    assert first.do("keys") == "1"


def test_a_tenant_at_its_quotas_can_still_shut_down(cluster):
    quotas = {"jobs": 2, "workers": 4, "waiting_requests": 1, "open_calls": 4, "store_bytes": 4096}
    tenants = Tenants(cluster, bytes_in_flight="32 KiB", **quotas)
    ending, (holder, _) = tenants.job(size=2), tenants.job(name="second", size=2)
    holder.do("put key 0")
    holder.do(f"put key {4096 - tenants.used('store_bytes')}")
    holder.do("aside share 8000")
    for quota, limit in quotas.items():
        tenants.await_used(quota, limit)
    together(ending, "shutdown")
    assert cluster.jobs()["small/train"] == {"COMPLETED": 2}


def test_a_request_takes_65536_keys_and_far_more_are_refused(cluster):
    count = 65536
    (worker,) = Tenants(cluster).job()
    refusal = worker.ask(f"put-many {8 * count}")
    assert refusal.startswith("RESOURCE_EXHAUSTED")
    assert "65,536 keys in one request: use fewer at once" in refusal
    assert worker.do("keys") == "0"
    worker.do(f"put-many {count}")
    assert worker.do("keys") == str(count)
