"""Jobs that train with `rankwire.torch.resilient` and are disturbed, for torch_recovery.py.

Every worker and replacement is forked from this process, which has done the imports. A standalone
coordinator lets any of them die.
"""

import dataclasses
import faulthandler
import functools
import itertools
import multiprocessing.connection
import os
import pickle
import random
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwire
import rankwire.torch
from rankwire import _snapshots
from rankwire.torch import _commits, _recovery, _resilient

ADDRESS = "127.0.0.1:7000"
SAMPLES, BATCH, EPOCHS = 45, 4, 2
WAIT_LIMIT = 40
ALONE = {"replace": False, "options": {"replacement_timeout": 0.3}}

_numbers = itertools.count()
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclasses.dataclass
class Event:
    """Happens once, when that worker first comes to that place, with `step` steps committed."""

    place: str
    worker: int
    step: int | None = None
    action: Callable = die
    after: int | None = None  # The index of an event that must have happened.


@dataclasses.dataclass
class Job:
    size: int = 2
    events: tuple = ()
    kind: str = "ddp"  # Or "fsdp", or "separate" for weights that differ.
    extra: str = ""  # What the step has besides.
    replace: bool = True
    newcomer: bool = False  # One starts when a worker calls `admit`.
    backend: str = "gloo"
    group: str | None = None
    folder: str | None = None
    interval: float = 600
    epochs: int = EPOCHS
    loader: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    program: Callable | None = None

    def run(self):
        """Returns each worker's result or exception by its number, or else its exit status."""
        self.home = Path(f"job{next(_numbers)}").absolute()
        self.home.mkdir()
        running = {number: self._fork(number, late=False) for number in range(self.size)}
        results, awaited = {}, self.newcomer
        while running:
            multiprocessing.connection.wait([each.sentinel for each in running.values()], 0.02)
            if awaited and (self.home / "admit").exists():
                running[self.size], awaited = self._fork(self.size, late=True), False
            for number, process in list(running.items()):
                status = process.exitcode
                if status == -signal.SIGKILL and self.replace:
                    running[number] = self._fork(number, late=True)
                elif status is not None:
                    file = self.home / f"result{number}"
                    result = pickle.loads(file.read_bytes()) if file.exists() else None
                    results[number] = status or result
                    del running[number]
        missed = [x for at, x in enumerate(self.events) if not (self.home / f"event{at}").exists()]
        assert not missed, (missed, results)
        return [results[each] for each in sorted(results)]

    def _fork(self, number, late):
        fork = multiprocessing.get_context("fork").Process
        process = fork(target=Worker(self, number).work, args=(late,))
        process.start()
        return process


@dataclasses.dataclass
class Raised:
    type: str
    text: str
    code: str | None
    runs: int
    traceback: str


class Samples(torch.utils.data.Dataset):
    def __init__(self, noisy):
        self.noisy = noisy
        self.x = torch.randn(SAMPLES, 6, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand() if self.noisy else 0
        return index, self.x[index] + noise / 10, int(self.x[index].sum() > 0)


def make_model():
    # Batch norm would cancel a bias, and AdamW would magnify the rounding that is its gradient.
    first = nn.Linear(6, 8, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 2))


def values_of(model):
    entries = model.state_dict().items()
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).tolist() for k, v in entries}


class Worker:
    """`current` is this process's."""

    current = None

    def __init__(self, job, number):
        self.job, self.number = job, number
        self.state = self.training = None
        self.starts, self.evaluated = [], 0
        self.validation = rankwire.torch.DataLoader(range(12), 2)

    def at(self, place):
        for index, event in enumerate(self.job.events):
            here = (event.place, event.worker) == (place, self.number)
            due = event.after is None or (self.job.home / f"event{event.after}").exists()
            mark = self.job.home / f"event{index}"
            if here and due and event.step in (None, self.state.step) and not mark.exists():
                mark.touch()
                event.action()

    def _mark(self, owner, name, place):
        function = getattr(owner, name)

        def marked(*args, **keywords):
            self.at(f"before {place}")
            result = function(*args, **keywords)
            self.at(f"after {place}")
            return result

        setattr(owner, name, marked)

    def _mark_the_library(self):
        self._mark(_commits.Run, "_meet", "meeting")
        self._mark(_commits.Run, "_record", "record")
        self._mark(_resilient._Training, "regroup", "regroup")
        self._mark(_recovery, "_offer", "offer")
        self._mark(_recovery, "_share_weights", "weights")
        self._mark(_recovery, "_own_values", "own state")
        self._mark(_snapshots, "publish", "publish")
        self._mark(_snapshots, "unpublish", "unpublish")
        self._mark(rankwire.Group, "broadcast", "broadcast")
        self._mark(type(self.state._contents), "restore", "restore")
        run = _resilient._Training.run

        def note(training, function):
            self.training = training
            return run(training, function)

        _resilient._Training.run = note

    def _assign(self, model):
        state = self.state
        state.model = model
        two = "two optimizers" in self.job.extra
        state.optimizer = torch.optim.AdamW((model[:2] if two else model).parameters(), 0.01)
        if two:
            state.second = torch.optim.SGD(model[2:].parameters(), 0.1, momentum=0.9)
        state.schedule = torch.optim.lr_scheduler.LambdaLR(state.optimizer, lambda at: 0.9**at)
        state.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)

    def _step(self, forward, indices, x, y):
        state, extra = self.state, self.job.extra
        state.model.zero_grad()
        state.seen.append((state.loader.epoch, indices.tolist()))
        loss = nn.functional.cross_entropy(forward(x), y)
        skipped = (0, 1, 2, 7) if "overflow" in extra else ()
        state.scaler.scale(loss * (torch.inf if state.step in skipped else 1)).backward()
        if "by hand" in extra:
            with torch.no_grad():
                for each in state.model.parameters():
                    each.sub_(each.grad / 1000)
        else:
            state.scaler.step(state.optimizer)
            self.at("optimizer")
            if "two optimizers" in extra:
                state.scaler.step(state.second)
            state.scaler.update()
            state.schedule.step()
        if "collective" in extra:
            dist.all_reduce(loss.detach().clone())
        if "total" in extra:
            state.total += loss.item()
        state.commit()
        self.at("committed")
        if "evaluation" in extra:
            state.model.eval()
            self.evaluated = 0
            for _ in self.validation:
                dist.barrier()
                self.evaluated += 1
                self.at("evaluation")
            assert self.evaluated == len(self.validation)
            state.model.train()

    def _train(self, state):
        self.starts.append(state.step)
        if self.job.kind == "fsdp":
            model = self._make_model()
            fully_shard(model[0])
            self._assign(fully_shard(model))
        elif "inside" in self.job.extra:
            self._assign(self._make_model())
        self.at("start")
        forward = DistributedDataParallel(state.model) if self.job.kind == "ddp" else state.model
        while state.loader.epoch < self.job.epochs:
            for batch in state.loader:
                self._step(forward, *batch)
        self.at("end")
        return {
            "model": values_of(state.model),
            "own": [state.seen, state.total, state.scaler.get_scale(), state.step],
            "mode": self.training._history.mode.name,
            "size": dist.get_world_size(),
            "starts": self.starts,
        }

    def _make_model(self):
        model = make_model()

        def in_forward(_module, _inputs, output):
            self.at("forward")
            output.register_hook(lambda _: self.at("backward"))

        model[2].register_forward_hook(in_forward)
        return model

    def _run(self):
        job = self.job
        torch.manual_seed(0)
        loader = rankwire.torch.DataLoader(Samples(noisy=True), BATCH, shuffle=True, **job.loader)
        self.state = rankwire.torch.State(
            loader=loader, seen=[], total=0.0, folder=job.folder, checkpoint_interval=job.interval
        )
        if job.kind != "fsdp" and "inside" not in job.extra:
            self._assign(self._make_model())
        for seed in (random.seed, np.random.seed, *[torch.manual_seed] * (job.kind != "fsdp")):
            seed(self.number)
        self._mark_the_library()
        resilient = rankwire.torch.resilient(job.backend, group=job.group, **job.options)
        return resilient(self._train)(self.state)

    def work(self, late):
        Worker.current, job = self, self.job
        os.setpgid(0, 0)
        faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True)
        place = {"coordinator": ADDRESS, "job": job.home.name, "timeout": WAIT_LIMIT}
        if self.number < job.size:
            place |= {"rank": self.number, "world_size": job.size}
        if job.group is None:
            place |= {"name": f"worker{self.number}", "join_running": late}
        try:
            rankwire.init(**place, group=job.group)
            result = (job.program or Worker._run)(self)
            rankwire.shutdown()
        except Exception as error:
            about = type(error).__name__, str(error), getattr(error, "code", None)
            result = Raised(*about, len(self.starts), traceback.format_exc())
        (job.home / f"result{self.number}").write_bytes(pickle.dumps(result))


@functools.cache
def undisturbed(size=2, kind="ddp", extra=""):
    return finished(Job(size, kind=kind, extra=extra).run())


def finished(results):
    for each in results:
        assert isinstance(each, dict), getattr(each, "traceback", results)
    return results


def assert_same(results, expected):
    """Bit for bit on two ranks. With more, the order of a sum depends on DDP's buckets."""
    for result, wanted in zip(finished(results), expected, strict=True):
        tolerance = 0 if len(results) <= 2 else 1e-5
        for key, value in wanted["model"].items():
            np.testing.assert_allclose(result["model"][key], value, 0, tolerance, err_msg=key)
        assert result["own"] == wanted["own"], (result["own"], wanted["own"])


def assert_heals(*events, size=2, kind="ddp", extra="", mode=None, **more):
    results = Job(size, events, kind, extra, **more).run()
    assert_same(results, undisturbed(size, kind, extra))
    assert mode is None or {each["mode"] for each in results} == {mode}, results
    return results


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def together(place, step, *workers):
    """None of them dies before all are there."""

    def die_with_the_others():
        home = Worker.current.job.home
        (home / f"{place}-{step}-{Worker.current.number}").touch()
        wait_until(lambda: len(list(home.glob(f"{place}-{step}-*"))) == len(workers))
        die()

    return [Event(place, each, step, die_with_the_others) for each in workers]
