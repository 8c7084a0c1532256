"""Store waits that end early, or must not. The heartbeat timeout is the grace period."""

import os
import time

from scenario import RANK, WAIT_LIMIT, die, main, raises

import rankwire

PAST_GRACE = 1.8 * float(os.environ["RANKWIRE_HEARTBEAT_TIMEOUT"])


def setter_dies():
    rankwire.init()
    rankwire.barrier()
    if RANK == 1:
        die()
    try:
        rankwire.store().get("checkpoint", timeout=WAIT_LIMIT)
    except rankwire.Timeout as error:
        outcome = error
    assert isinstance(outcome, rankwire.WorkerLost)
    assert outcome.ranks == (1,)
    assert "nobody is left" in str(outcome)
    rankwire.regroup()
    rankwire.shutdown()


def set_late(*_):
    time.sleep(PAST_GRACE)
    rankwire.store().set("late", "value")


def callback_sets():
    rankwire.init()
    store = rankwire.store()
    if RANK == 0:
        call = rankwire.rpc_async(1, lambda: rankwire.store().wait("go"))
        call.add_done_callback(set_late)
        store.set("go", "")
        assert store.get("late", timeout=WAIT_LIMIT) == b"value"
        with raises(rankwire.Timeout, "nobody is left .* rank 1 called shutdown"):
            store.queue_pop("work", timeout=WAIT_LIMIT)
    rankwire.shutdown()


def watcher_sets():
    rankwire.init()
    rankwire.watch(lambda worker, _: worker.state == "LOST" and set_late())
    rankwire.barrier()
    if RANK == 1:
        die()
    assert rankwire.store().get("late", timeout=WAIT_LIMIT) == b"value"
    rankwire.regroup()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
