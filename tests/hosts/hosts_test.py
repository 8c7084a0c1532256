"""Jobs that span hosts, and links that fail between them."""

import re
import time

from support.command import binary, worker
from support.network import ask_all, start_job


def shut_down(workers):
    assert ask_all(workers, "shutdown") == ["OK"] * len(workers)
    assert [each.finish() for each in workers] == [0] * len(workers)


def test_a_job_spans_hosts_and_advertises_reachable_addresses(hosts):
    workers = start_job(hosts, "")
    for table in ask_all(workers, "table"):
        assert re.findall(r"@([\d.]+):", table) == [host.address for host in hosts]
    for rank in range(3):
        assert ask_all(workers, f"call {rank} whoami") == [f"OK worker{rank}"] * 3
    assert ask_all(workers, "gather") == ["OK worker0 worker1 worker2"] * 3
    shut_down(workers)


def test_a_short_partition_loses_nobody_and_repeats_nothing(hosts):
    workers = start_job([*hosts, hosts[2]], "heartbeat_timeout=8")
    first, second, adder, waiter = workers
    assert adder.ask("call 1 count_runs") == "OK 1"

    hosts[2].cut()
    assert adder.ask("begin 1 count_runs") == "OK"
    assert first.ask("begin 3 count_runs") == "OK"
    adder.tell("add steps 10")
    assert second.ask("add steps 1") == "OK 1"
    for each in (first, second, waiter):
        each.tell("barrier")
    time.sleep(2.5)  # The length of the partition.
    assert not any(each.unread() for each in workers)
    hosts[2].mend()

    assert adder.read() == "OK 11"
    adder.tell("barrier")
    assert [each.read() for each in workers] == ["OK"] * 4
    assert adder.ask("result") == "OK 2"
    assert first.ask("result") == "OK 1"

    assert adder.ask("add steps 0") == "OK 11"
    assert adder.ask("call 1 count_runs") == "OK 3"
    assert first.ask("call 3 count_runs") == "OK 2"
    assert first.ask("barrier 0.1").startswith("DEADLINE_EXCEEDED [1,2,3]")
    assert ask_all(workers, "states") == ["OK RUNNING RUNNING RUNNING RUNNING"] * 4
    shut_down(workers)


def test_after_a_long_partition_the_rest_regroup_and_refuse_the_worker(hosts):
    first, outcast, last = start_job(hosts, "heartbeat_timeout=2")
    survivors = [first, last]

    hosts[1].cut()
    outcast.tell("add ghost 1")
    for answer in ask_all(survivors, "barrier"):
        assert re.match(r"WORKER_LOST \[1\].*worker1.*silent", answer)
    assert ask_all(survivors, "regroup") == ["OK 2"] * 2
    assert not outcast.read().startswith("OK")
    hosts[1].mend()

    # Only its peer can know this, so the link is back.
    assert "no longer a member" in outcast.ask("call worker2 count_runs")
    assert not outcast.ask("regroup").startswith("OK")
    assert first.ask("call worker2 count_runs") == "OK 1"
    assert first.ask("keys") == "OK 0"
    assert ask_all(survivors, "gather") == ["OK worker0 worker2"] * 2
    shut_down(survivors)


def test_the_launcher_spans_hosts(hosts):
    run = [binary("cli/rankwire"), "run", "-n", 2, "--nnodes", 2]
    run += ["--master", f"{hosts[0].address}:29500"]
    script = worker("start", "table", "call 0 whoami", "call 3 whoami", "gather", "shutdown")
    # The second host starts first, and has to wait for the coordinator.
    launchers = {
        node: hosts[node].start(*run, "--node-rank", node, "--", *script) for node in (1, 0)
    }
    addresses = [hosts[rank // 2].address for rank in range(4)]
    # Node 0 first: the job goes on until rank 0 has read that launcher's input to its end.
    for node, launcher in sorted(launchers.items()):
        assert launcher.finish() == 0, launcher.output
        assert re.findall(r"@([\d.]+):", launcher.output) == addresses * 2
        for rank in (2 * node, 2 * node + 1):
            assert f"[{rank}] OK worker0 worker1 worker2 worker3\n" in launcher.output
