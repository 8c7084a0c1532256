"""`resilient`: runs a training function again after a loss, from its state's last commit."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
import re
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwire import _collectives, _groups, _lifecycle, _native, _pickling, _process_state, _store
from rankwire._errors import Error, Timeout, from_status
from rankwire._groups import Group
from rankwire.torch import _copies, _generation, _group, _items, _loader, _patching, _recovery
from rankwire.torch._checkpoints import Writer
from rankwire.torch._commits import Members, Regroup, Request, Run
from rankwire.torch._copies import Pickled
from rankwire.torch._history import History, Mode
from rankwire.torch._state import State

P = ParamSpec("P")
T = TypeVar("T")

# The seconds for which a backend's error waits for a loss as its cause.
_LOSS_WAIT = 10.0
# The characters of an error's description that the other workers get.
_MAX_CAUSE = 2000
# Gloo's errors are plain RuntimeErrors. All name its source files, but the one after an abort.
_GLOO_ERROR = re.compile("gloo|caused pair closure", re.IGNORECASE)
_CHANGE_CODES = ("WORKER_LOST", "UNAVAILABLE", "ABORTED")

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# The items that have been restored, and that no step has used since.
_restored: Callable[[], Iterable[object]] = tuple
# The default process group that the last resilient function has left running.
_left_running: Callable[[], object] = lambda: None  # noqa: E731


def _note_wrapper(init: Callable[..., None], wrapper: Any, *args: Any, **keywords: Any) -> None:
    """A restored model needs no broadcast, which would also overwrite each rank's own buffers."""
    _wrappers.add(wrapper)
    module = args[0] if args else keywords.get("module")
    restored = (each for each in _restored() if isinstance(each, torch.nn.Module))
    if any(module is part for each in restored for part in each.modules()):
        given = inspect.signature(init).bind(wrapper, *args, **keywords)
        if "init_sync" in given.signature.parameters.keys() - given.arguments.keys():
            keywords["init_sync"] = False
    init(wrapper, *args, **keywords)


@functools.cache
def _install() -> None:
    _patching.wrap(DistributedDataParallel, "__init__", _note_wrapper)
    importlib.import_module("torch._dynamo")  # It takes seconds, which a spare has before it joins.


def _refuse_stale_wrapper(*_: object) -> None:
    raise _process_state.misuse(
        "this DistributedDataParallel is of a process group that has ended: make it anew each time "
        "the resilient function runs"
    )


def _detach_wrappers() -> None:
    """Their hooks stay on the model until they are freed, and would use the old group."""
    for each in list(_wrappers):
        if hasattr(each, "reducer"):
            each.reducer._remove_autograd_hooks()
            each.register_forward_pre_hook(_refuse_stale_wrapper)
    _wrappers.clear()


def _is_of_communication(error: Exception) -> bool:
    if isinstance(error, Error):
        return error.code in _CHANGE_CODES or isinstance(error, Timeout)
    of_gloo = type(error) is RuntimeError and _GLOO_ERROR.search(str(error)) is not None
    return of_gloo or isinstance(error, dist.DistError)


class _OthersError(Exception):
    """Another worker's own error has ended the training. It has the description of that."""


class _Training:
    """One call of a resilient function."""

    def __init__(
        self, state: State, initial: Pickled, group: Group, name: str, start: Callable[[], None]
    ) -> None:
        self._state = state
        self._group = group
        self._agent = _groups.agent_of(group)
        self._name = name
        self._start_process_group = start
        self._history = History(_copies.Copies(group), initial, state.step)
        self._writer: Writer | None = None
        self._last_checkpoint = time.monotonic()
        # Of this start of the process group: the name of our collectives, and the key of an error.
        self._collective = self._failure_key = ""
        self._candidates: set[str] = set()
        self._is_stepping = False
        self._terminated = False
        self._on_sigterm: Any = None
        _process_state.current().agent.watch(functools.partial(_note_candidate, self._candidates))

    def _has_candidate(self, members: Members) -> bool:
        if self._group.name is None:
            return bool(self._candidates)
        return members.me.rank == 0 and len(self._group.workers()) > members.size

    def _requests(self, members: Members) -> Request:
        requests = Request.LAST_CHECKPOINT if self._terminated else Request(0)
        writer = self._writer if members.me.rank == 0 else None
        if writer is not None and writer.is_due(self._state._interval):
            requests |= Request.CHECKPOINT
        if self._has_candidate(members):
            requests |= Request.REGROUP
        return requests

    def _finish_checkpoint(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    def _commit(self, run: Run) -> None:
        run.commit()
        if Request.LAST_CHECKPOINT in run.agreed:
            self._exit_if_terminated()
        if Request.REGROUP in run.agreed and self._history.mode is not Mode.SHARDED:
            self._finish_checkpoint()
            self._group.barrier(math.inf, name=self._collective)
            raise Regroup

    def _exit_if_terminated(self) -> None:
        """Does what SIGTERM would have done."""
        if self._terminated:
            self._terminated = False
            ours = signal.signal(signal.SIGTERM, self._on_sigterm)
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, ours)

    def _note_sigterm(self, *_: object) -> None:
        self._terminated = True
        if not self._is_stepping:
            self._exit_if_terminated()

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if self._state._folder is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._on_sigterm = signal.signal(signal.SIGTERM, self._note_sigterm) or signal.SIG_DFL
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    @contextlib.contextmanager
    def _stepping(self, members: Members) -> Iterator[None]:
        global _restored  # noqa: PLW0603
        contents, generation = self._state._contents, _generation.current(self._agent)
        if self._state._folder is not None:
            last = self._last_checkpoint if self._writer is None else self._writer.last_at
            self._writer = Writer(self._state._folder, self._group, self._collective, last)
        requests = functools.partial(self._requests, members)
        run = Run(self._state, self._history, members, self._writer, requests)
        _restored = contents.restored
        contents.commit = functools.partial(self._commit, run)
        generation.on_collective = _collectives.on_collective = run.on_collective
        self._is_stepping = True
        try:
            yield
        except BaseException:
            run.end()
            raise
        finally:
            run.remove_hook()
            _restored = tuple
            contents.commit = generation.on_collective = _collectives.on_collective = None
            self._is_stepping = False
            self._exit_if_terminated()

    def run(self, function: Callable[[], T]) -> T:
        self._agent.await_membership(0.0)
        generation = _generation.current(self._agent)
        start = f"{generation.number}.{generation.groups_started}"
        earlier = self._others_failure()
        self._collective = f"rankwire.torch.State {start}"
        # Not among the generation's keys, since it is still read after the regroup.
        self._failure_key = f"rankwire/failure/{self._group.name or ''}/{start}"
        if earlier is not None:  # It came with a loss, and the replacements have yet to hear.
            raise _OthersError(earlier)
        self._start_process_group()
        members = Members(self._group, self._agent, self._collective)
        self._candidates -= {row[0] for row in self._agent.workers()}
        resumed = _recovery.recover(self._state, self._history, members, self._name)
        if resumed and members.me.rank == 0:
            _native.warn(
                f"training goes on from step {self._state.step}, with {members.size} workers"
            )
        with self._stepping(members):
            result = function()
            self._finish_checkpoint()
            # Until every worker has got here, a replacement may need this one's state.
            self._group.barrier(math.inf, name=members.collective)
        self._state._contents.assigned, self._state._contents.unassigned = set(), {}
        self._history.copies.keep_only(0, 0)
        return result

    def _others_failure(self) -> str | None:
        if self._failure_key and _process_state.peek() is not None:
            with contextlib.suppress(Error):
                failure = _store.peek(_store.store(), self._failure_key)
                return None if failure is None else failure.decode()
        return None

    def _has_changed(self) -> bool:
        """The coordinator knows, and fails this at once if a member is gone or regrouping."""
        try:
            self._group.barrier(_LOSS_WAIT, name="rankwire.torch.resilient")
        except Error as answer:
            return answer.code in _CHANGE_CODES
        return False

    def is_loss(self, error: Exception) -> bool:
        """If it is not, this ends the other workers' calls, and raises if one has ended ours."""
        if _process_state.peek() is None:
            return False
        others = str(error) if isinstance(error, _OthersError) else None
        if _is_of_communication(error):
            changed = self._others_failure() is None and self._has_changed()
            others = self._others_failure()
            if changed and others is None:
                return True
        elif isinstance(error, Error) and self._collective in str(error):
            others = self._others_failure()
        if others is not None:
            self._fail_others(others)
            raise from_status("ABORTED", others) from None
        # A fault of the device is no error of the program's, and a replacement may not have it.
        if not isinstance(error, getattr(torch, "AcceleratorError", ())):
            name = _process_state.current().agent.worker()[0]
            self._fail_others(f'worker "{name}" has raised {_pickling.describe(error)}')
        return False

    def _fail_others(self, cause: str) -> None:
        """Or they would take this worker's exit for a loss, and repeat the step that has failed."""
        if not self._failure_key:  # This worker has not been let in.
            return
        text = cause[:_MAX_CAUSE].encode(errors="replace")
        with contextlib.suppress(Error):
            _store.store().compare_set(self._failure_key, "", text)
            self._agent.abort_collective(self._collective, text, False)
        with contextlib.suppress(Error):
            if (abort := _generation.current(self._agent).abort_groups) is not None:
                abort()

    def regroup(self, min_workers: int, replacement_timeout: float) -> None:
        """Waits for as many workers as there were, and else goes on with those that it can."""
        self._finish_checkpoint()  # Or it might be removed while the next generation reads it.
        size = self._group.size
        try:
            if self._history.mode is not Mode.SHARDED and min_workers < size:
                with contextlib.suppress(Timeout):
                    self._group.regroup(size, replacement_timeout)
                    return
                size = min_workers
            if self._others_failure() is None:
                self._group.regroup(size)
        except Error:
            if self._others_failure() is None:
                raise


def _note_candidate(candidates: set[str], row: tuple[Any, ...], _: str) -> None:
    name, rank, _, _, state, _ = row
    (candidates.add if rank < 0 and state == "UNINITED" else candidates.discard)(name)


def _find_state(args: tuple[Any, ...], keywords: dict[str, Any]) -> State:
    states = [each for each in (*args, *keywords.values()) if isinstance(each, State)]
    if len(states) != 1:
        raise TypeError(f"a resilient function takes one rankwire.torch.State, not {len(states)}")
    return states[0]


def _end_last_process_group() -> None:
    if not dist.is_initialized():
        return
    if _left_running() is not dist.group.WORLD:
        raise _process_state.misuse(
            "a resilient function starts the process group itself, and a new one after each loss: "
            "leave out init_process_group, and make whatever uses the group inside the function"
        )
    _detach_wrappers()
    dist.destroy_process_group()


def resilient(
    backend: str | None = None,
    *,
    min_workers: int = 1,
    replacement_timeout: float = 60,
    group: Group | str | None = None,
    **options: Any,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a training function that takes a `State`, so that it outlasts lost workers.

    A call joins the job, starts the process group, and runs the function. After a loss it regroups,
    brings the state back to its last commit on every worker, starts a new group, and runs the
    function again. Any other error is raised as it is, and ends the other workers' calls too.

    Args:
        backend: As for `init_process_group`.
        min_workers: If no replacement comes, training goes on with as few as these, unless the
            model is sharded. It grows again at a commit when a worker arrives.
        replacement_timeout: The seconds to wait for one; fewer if the launcher will start none.
        group: This worker's named group, to train in; by default, the whole job.
        options: Further keywords of `init_process_group`, such as ``timeout`` and ``device_id``.
    """
    if callable(backend):
        raise TypeError('resilient takes a backend: write @rankwire.torch.resilient("gloo")')
    if not isinstance(min_workers, int) or min_workers < 1:
        raise ValueError(f"min_workers is {min_workers!r}: give a count of 1 or more")
    _process_state.seconds(replacement_timeout)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def train(*args: P.args, **keywords: P.kwargs) -> T:
            global _left_running  # noqa: PLW0603
            state = _find_state(args, keywords)
            state._contents.check_sharded()
            _end_last_process_group()
            _install()
            # Before it joins, since the others wait for a replacement from then on.
            initial = _copies.dumps(_items.everything(state._contents.items))
            if _process_state.peek() is None:
                _lifecycle.init()
            scope = group if isinstance(group, Group) else Group(group)
            start = functools.partial(_group.init_process_group, backend, group=scope, **options)
            name = getattr(function, "__qualname__", type(function).__qualname__)
            training = _Training(state, initial, scope, name, start)
            with training.catching_sigterm():
                while True:
                    try:
                        return training.run(functools.partial(function, *args, **keywords))
                    except Regroup:
                        pass
                    except Exception as error:
                        if not training.is_loss(error):
                            raise
                        traceback.clear_frames(error.__traceback__)
                    finally:
                        if dist.is_initialized():
                            _left_running = weakref.ref(dist.group.WORLD)
                    _detach_wrappers()
                    _loader.rewind_all()
                    training.regroup(min_workers, replacement_timeout)

        return train

    return decorate
