"""What RANKWIRE_LOG=debug tells of a worker."""

from support.command import wait_until


def test_it_tells_of_a_join_a_connection_and_a_loss(cluster, transport):
    caller, callee = cluster.start().job("vision", "train", 2, env={"RANKWIRE_LOG": "debug"})
    caller.do("call worker1 echo x")
    assert "accepted a connection from worker0, over " in callee.log
    callee.kill()
    assert caller.ask("call worker1 echo x").startswith("WORKER_LOST [1]")
    story = [
        "worker0 joins as rank 0 of 2",
        'with a Hello to join job "train"',
        "opened by a Welcome",
        "worker0 is in generation 1",
        "dialling worker1 at 127.0.0.1",
        "connected to worker1, over ",
        'worker "worker1" (rank 1) is lost: its process has ended',
    ]
    wait_until(lambda: story[-1] in caller.log)
    places = [caller.log.index(each) for each in story]
    assert places == sorted(places)
