"""The controller calls an actor of Monarch's."""

from typing import Any

from monarch.actor import Actor, endpoint, this_host  # type: ignore[import-not-found]

from bench.actors.workload import Counter, measure


class MonarchCounter(Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        self._counter = Counter()

    @endpoint  # type: ignore[untyped-decorator]
    def add(self, amount: Any) -> int:
        return self._counter.add(amount)


if __name__ == "__main__":
    processes = this_host().spawn_procs(per_host={"cpus": 1})
    counter = processes.spawn("counter", MonarchCounter)
    measure(
        lambda amount: counter.add.call_one(amount).get(),
        counter.add.call_one,
        lambda future: future.get(),
    )
    processes.stop().get()
