"""Named groups. The test drives each worker, so that it chooses the order of events."""

import re
import sys
from pathlib import Path

import pytest
from support.command import binary, wait_until
from support.network import Network, ask_all

WORKER = (sys.executable, Path(__file__).with_name("programs") / "group_worker.py")


class Job:
    """Its ranks alternate between the groups, so that a rank in one is not that in the job."""

    def __init__(self, network, master):
        self._network, self._master = network, master

    def begin(self, group, rank=None, size=None):
        worker = self._network.start(WORKER)
        worker.tell(
            f"rankwire.init(None, {rank}, {size}, group={group!r}, master={self._master!r}); "
            "group = rankwire.group(); me = rankwire.me().name"
        )
        return worker

    def start(self, *groups):
        workers = [self.begin(group, rank, len(groups)) for rank, group in enumerate(groups)]
        assert [each.read() for each in workers] == ["None"] * len(workers)
        return workers

    def join(self, *place):
        worker = self.begin(*place)
        assert worker.read() == "None"
        return worker

    def repl(self):
        """Its prompts go to standard error, and the value of each expression to its output."""
        repl = self._network.start([sys.executable, "-qi"])
        repl.tell(f"import rankwire; rankwire.init(group='notebook', master={self._master!r})")
        assert repl.ask("rankwire.me().name") == "'notebook0'", repl.log
        return repl


@pytest.fixture
def job(tmp_path, reserve_address, transport):
    network = Network(tmp_path)
    yield Job(network, reserve_address())
    network.close()


def expect(workers, line, *values):
    """Each gives its own value, or all give the only one."""
    values = values * len(workers) if len(values) == 1 else values
    assert ask_all(workers, line) == [repr(each) for each in values]


def refused(workers, line, pattern):
    for answer in ask_all(workers, line):
        assert re.match(pattern, answer), answer


def await_state(workers, name, state):
    line = f"rankwire.worker({name!r}).state"
    wait_until(lambda: ask_all(workers, line) == [repr(state)] * len(workers))


def kill(worker, name, observers):
    worker.popen.kill()
    await_state(observers, name, "LOST")


def shut_down(workers):
    expect(workers, "rankwire.shutdown()", None)
    assert [each.finish() for each in workers] == [0] * len(workers)


def check_workers(everyone):
    names = ["trainer0", "rollout0", "trainer1", "rollout1"]
    expect(everyone, "rankwire.all_gather(me)", names)
    expect(everyone, "group.rank, group.size", (0, 2), (0, 2), (1, 2), (1, 2))
    expect(everyone, "[each.group for each in rankwire.workers()]", ["trainer", "rollout"] * 2)
    listed = "[(each.name, each.rank) for each in rankwire.group('rollout').workers()]"
    expect(everyone, listed, [("rollout0", 1), ("rollout1", 3)])
    first = everyone[:1]
    expect(first, "import copy; info = rankwire.worker(3); name, rank, ip, port, _ = info", None)
    copies = "copy.copy(info), info._replace(rank=9), rankwire.rpc_sync(1, lambda x: x, (info,))"
    expect(first, f"[each.group for each in ({copies})]", ["rollout"] * 3)
    assert first[0].ask("info").endswith("state='RUNNING', group='rollout')")


def check_collectives(trainers, rollouts):
    """Both groups run each at once, under the same name."""
    both = [*trainers, *rollouts]
    names = [["trainer0", "trainer1"]] * 2 + [["rollout0", "rollout1"]] * 2
    expect(both, "group.all_gather(me)", *names)
    expect(both, "group.broadcast(me, root=1)", *(each[1] for each in names))
    expect(
        both,
        "nccl.share_ids([me.encode()], root=1, group=group)[0].decode()",
        *(each[1] for each in names),
    )
    expect(both, "large = np.full(1 << 20, len(me) + rankwire.me().rank, 'int32')", None)
    sums = "[int(each.sum()) >> 20 for each in group.all_gather(large)]"
    expect(both, sums, [8, 10], [8, 10], [9, 11], [9, 11])
    expect(both, "int(group.broadcast(large, root=1).sum()) >> 20", 10, 10, 11, 11)
    refused(rollouts[:1], "group.barrier(timeout=0.05)", r"Timeout\[1\]")
    refused(rollouts, "group.broadcast(root=2)", r"Error.*root")
    unpicklable = "group.all_gather((x for x in ()) if group.rank else 0)"
    refused(rollouts, unpicklable, "SerializationError")
    expect(both, "group.barrier()", None)


def check_shards(members, reader):
    fetched = "rankwire.fetch('shards')"
    expect(members, "rankwire.publish('shards', [me], group=group)", 1)
    expect([reader], fetched, (1, [["rollout0"], ["rollout1"]]))
    value = "{'all': me, me: 1, 'inner': {me: 2, 'all': me}}"
    expect(members, f"rankwire.publish('shards', {value}, group='rollout')", 2)
    inner = {"rollout0": 2, "all": "rollout0", "rollout1": 2}
    expect(
        [reader], fetched, (2, {"all": "rollout0", "rollout0": 1, "inner": inner, "rollout1": 1})
    )
    value = "{'bad': (x for x in ())} if group.rank else {}"
    refused(members, f"rankwire.publish('shards', {value}, group=group)", "SerializationError")
    refused(
        members[:1], "rankwire.publish('shards', 0, group=group, timeout=0.05)", r"Timeout\[1\]"
    )
    expect(members, "rankwire.publish('n' * 255, 0, group=group)", 1)
    refused(members, "rankwire.publish('', 0, group=group)", "Error.*name")
    expect(members, "rankwire.publish('shards', np.full(2, group.rank), group=group)", 3)
    into = "[each.tolist() for each in rankwire.fetch('shards', into=list(np.full((2, 2), 7)))[1]]"
    expect([reader], into, [[0, 0], [1, 1]])


def check_misuse(trainer):
    expect([trainer], "other = rankwire.group('rollout')", None)
    uses = [
        "rank",
        "size",
        "generation()",
        "barrier()",
        "all_gather(1)",
        "broadcast()",
        "regroup()",
    ]
    uses = [f"other.{each}" for each in uses]
    for use in [*uses, "rankwire.publish('x', 1, group=other)", "nccl.share_ids([], group=other)"]:
        refused([trainer], use, r'Error\[\]: worker "trainer0" is not in the group "rollout"')
    refused([trainer], "rankwire.group('nobody').rpc_async(id)", 'Error.*no worker.*"nobody"')
    refused([trainer], "rankwire.group(3)", "TypeError.*a str")
    refused([trainer], "rankwire.group('').workers()", "ValueError.*name")
    refused([trainer], "rankwire.publish('x', 1, group=3)", "TypeError.*rankwire.group")
    refused([trainer], "rankwire.publish('x', 1, timeout=3)", "TypeError.*group")


def test_groups_have_their_own_ranks_and_collectives(job):
    everyone = job.start("trainer", "rollout", "trainer", "rollout")
    trainers, rollouts = everyone[::2], everyone[1::2]
    check_workers(everyone)
    check_collectives(trainers, rollouts)
    check_shards(rollouts, trainers[0])
    check_misuse(trainers[0])
    shut_down(everyone)


def outcomes(function):
    """Of a call to each rollout worker: its result, or the type of its error."""
    futures = f"rankwire.group('rollout').rpc_async({function})"
    outcome = "type(each.exception()).__name__ if each.exception() else each.wait()"
    return f"{{each.worker.name: {outcome} for each in {futures}}}"


def check_is_in_at_once(worker, name, trainer):
    expect([worker], "me, group.rank, group.generation()", (name, -1, 0))
    expect([worker], "rankwire.me().group, rankwire.me().state", ("rollout", "RUNNING"))
    expect([worker], "rankwire.rpc_sync('trainer1', lambda: rankwire.current_call().worker)", name)
    expect([worker], "int(rankwire.fetch('policy')[1].sum())", 1 << 20)
    expect([worker], "rankwire.store().set('last', me)", None)
    expect([trainer], "rankwire.store().get('last').decode()", name)
    expect([trainer], f"rankwire.rpc_sync({name!r}, lambda: rankwire.me().name)", name)


def test_a_loss_disturbs_only_its_own_group(job, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", binary("tests/doubles"))
    everyone = job.start("trainer", "rollout", "trainer", "rollout")
    trainers, survivor = everyone[::2], everyone[3]
    first, second = trainers
    expect([first], "import os; rankwire.publish('policy', np.ones(1 << 20))", None)
    expect(everyone, "ring = nccl.Communicator(group=group, device=0)", None)
    expect(everyone, "ring.rank, ring.size", (0, 2), (0, 2), (1, 2), (1, 2))

    # One trainer and one rollout worker are waiting when the other dies, in a call to both.
    first.tell("group.all_gather(me)")
    survivor.tell("group.barrier()")
    expect([second], "import os", None)
    dies = "lambda: os.kill(os.getpid(), 9) if rankwire.me().name == 'rollout0' else 1"
    expect([second], outcomes(dies), {"rollout0": "WorkerLost", "rollout1": 1})
    assert re.match(r"WorkerLost\[0\].*rollout0", survivor.read())
    await_state([second], "rollout0", "LOST")
    assert [second.ask("group.all_gather(me)"), first.read()] == ["['trainer0', 'trainer1']"] * 2
    expect(trainers, "[len(each) for each in group.all_gather(np.ones(1 << 18))]", [1 << 18] * 2)
    expect([second], outcomes("int"), {"rollout1": 0})
    wait_until(lambda: survivor.ask("ring.check()").startswith("WorkerLost[0]"))
    expect(trainers, "ring.check()", None)
    refused(trainers, "rankwire.barrier()", r"WorkerLost\[1\]")

    replacement = job.join("rollout", 1, 4)
    check_is_in_at_once(replacement, "rollout0", first)
    newcomer = job.join("rollout")
    check_is_in_at_once(newcomer, "rollout2", first)
    expect([first], outcomes("int"), dict.fromkeys(["rollout0", "rollout1", "rollout2"], 0))

    # Both wait in a collective for the regroup, which the trainers take no part in.
    refused([survivor], "group.barrier()", r"WorkerLost\[0\]")
    refused([newcomer], "group.barrier(timeout=0.05)", "Timeout")
    for each in (replacement, newcomer):
        each.tell("group.all_gather(me)")
    expect([survivor], "group.regroup()", 2)
    answers = [survivor.ask("group.all_gather(me)"), replacement.read(), newcomer.read()]
    assert answers == ["['rollout0', 'rollout1', 'rollout2']"] * 3
    expect([replacement, survivor, newcomer], "group.rank, group.size", (0, 3), (1, 3), (2, 3))
    expect(trainers, "group.barrier(), group.generation(), rankwire.generation()", (None, 1, 1))

    # The ranks close up after a second loss, and a third fails nobody's shutdown.
    kill(replacement, "rollout0", [survivor, newcomer])
    expect([survivor, newcomer], "group.regroup(), group.rank", (3, 0), (3, 1))
    expect([survivor, newcomer], "len(group.broadcast(np.ones(1 << 18), root=1))", 1 << 18)
    expect([survivor, newcomer], "rankwire.publish('names', me, group=group)", 1)
    expect([first], "rankwire.fetch('names')[1]", ["rollout1", "rollout2"])
    kill(survivor, "rollout1", trainers)
    shut_down([*trainers, newcomer])


def test_a_late_joiner_enters_the_whole_job_at_its_regroup(job):
    trainer, plain = job.start("trainer", None)
    expect([plain], "group.name, group.rank, group.size, rankwire.me().group", (None, 1, 2, None))
    late = job.join("trainer")
    late.tell("rankwire.all_gather(me)")
    expect([trainer, plain], "rankwire.regroup(min_workers=3)", 2)
    expect([trainer, plain], "rankwire.all_gather(me)", ["trainer0", "worker1", "trainer1"])
    assert late.read() == "['trainer0', 'worker1', 'trainer1']"
    shut_down([trainer, plain, late])


REPLACED = """
import os, rankwire
rankwire.init()
if rankwire.me().group == "rollout":
    if os.environ["RANKWIRE_RESTART_COUNT"] == "0":
        os._exit(1)
    print("called", rankwire.rpc_sync("trainer0", lambda: rankwire.me().name))
rankwire.shutdown()
"""


def test_a_shutdown_waits_for_the_launchers_replacement(launch):
    groups = "--group", "trainer=1", "--group", "rollout=1"
    job = launch("--elastic", *groups, "--", sys.executable, "-c", REPLACED)
    assert job.finish() == 0, job.log
    assert job.output == "[1] called trainer0\n"


DEFINITIONS = """
import dataclasses, enum, functools
SCALE = 2
def scale(x): return x * SCALE

def twice(x): return scale(scale(x))

@dataclasses.dataclass
class Counter:
    total: int
    def add(self, x):
        self.total += scale(x)
        return self.total

class Color(enum.Enum):
    RED = 1

class Refusal(Exception): pass

def refuse(): raise Refusal("no")

def call(*args): return rankwire.rpc_sync("rollout0", args[0], args[1:])

def caught(function):
    try: call(function)
    except Refusal as error: return str(error)
"""


def test_a_notebook_sends_what_it_defines_and_disturbs_nobody(job):
    workers = job.start("trainer", "rollout")
    expect(workers[:1], "rankwire.publish('policy', 'weights')", 1)
    notebook = job.repl()

    def shows(line, value):
        """An exception prints nothing here, so a second line follows."""
        notebook.tell(f"{line}\nprint('failed')")
        assert notebook.read() == repr(value), notebook.log
        notebook.read()

    notebook.tell(DEFINITIONS)
    shows("rankwire.fetch('policy')", (1, "weights"))
    shows("call(scale, 1), call(twice, 1), call(lambda: twice(2))", (2, 4, 8))
    shows("call(functools.partial(scale, 3)), call(Counter(1).add, 1)", (6, 3))
    shows("call(Counter, 5) == Counter(5), call(lambda x: x, Color.RED) is Color.RED", (True, True))
    shows("caught(refuse)", "no")
    notebook.tell("sample = call(lambda: __import__('__main__').Sample(4))")
    shows("sample.doubled()", 8)
    shows("call(lambda back: type(back) is __import__('__main__').Sample, sample)", True)
    shows("[each.wait() for each in rankwire.group('rollout').rpc_async(scale, (4,))]", [8])
    notebook.tell("old = rankwire.actor('rollout0', Counter, (0,))")
    shows("old.rpc_sync().add(1), old.to_here() == Counter(2)", (2, True))
    shows("rankwire.remote('rollout0', Counter, (1,)).rpc_sync().add(1)", 3)

    notebook.tell("SCALE = 3")
    shows("call(twice, 1), call(Counter(0).add, 1)", (9, 3))
    shows("Counter(0).add(1)", 3)  # The copies of the class that came back have not changed it.
    notebook.tell("def scale(x): return -x\n\nclass Counter:\n  def add(self, x): return 'new'\n")
    shows("call(scale, 1), call(twice, 1)", (-1, 1))
    shows("rankwire.actor('rollout0', Counter).rpc_sync().add(1)", "new")
    shows("old.rpc_sync().add(0)", 2)
    shows("rankwire.publish('code', twice)", 1)
    expect(workers, "rankwire.fetch('code')[1](5)", 5)

    shows("[rankwire.leave()]", [None])
    assert notebook.finish() == 0
    undisturbed = "rankwire.all_gather(me), group.barrier(), rankwire.generation()"
    expect(workers, undisturbed, (["trainer0", "rollout0"], None, 1))
    kill(job.repl(), "notebook0", workers)
    expect(workers, undisturbed, (["trainer0", "rollout0"], None, 1))
    job.repl()
    shut_down(workers)
