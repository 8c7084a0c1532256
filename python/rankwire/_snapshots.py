"""Snapshots: `publish`, `fetch` and `unpublish`."""

from __future__ import annotations

import operator
from typing import Any

from rankwire import _collectives, _cuda, _groups, _in_place, _process_state, _shards, _values

_VERSION_BITS = 63


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a snapshot's name is a str, not {type(name).__name__}")


def _publish_shard(
    group: _groups.Group | str, name: str, value: object, timeout: float | None
) -> int:
    session, agent = _process_state.current(), _groups.agent_of(group)
    seconds = _collectives.begin(agent, timeout, name)
    first = agent.worker()[1] == 0
    with _collectives.preparing(agent, name):
        own = list(_shards.plain_paths(value)) if first else []
    # What is not sharded is mostly the same on every member, and one copy of it is enough.
    paths = _collectives.broadcast_in(agent, own, 0, timeout, name)
    with _collectives.preparing(agent, name):
        shard = _values.encode(session, _shards.shard(value, () if first else set(paths)))
    with _collectives.waiting():
        return agent.publish(name, shard, seconds)


def publish(
    name: str,
    value: object,
    *,
    group: _groups.Group | str | None = None,
    timeout: float | None = None,
) -> int:
    """Copies `value`, and makes it the next version of `name`. It waits for no fetcher.

    Args:
        name: Any worker may publish under any name.
        value: What a call can carry, such as a ``state_dict``, but no remote reference.
        group: Makes it a collective, to which each member gives its shard. Dicts are joined by key,
            and DTensors become whole tensors. Any other item that several give is taken to be
            replicated. Shards that are neither become a list, in rank order.
        timeout: With `group`, the seconds to wait for its members; by default, the join timeout.

    Returns:
        The version. They count from 1.
    """
    session = _process_state.current()
    _check_name(name)
    if group is not None:
        return _publish_shard(group, name, value, timeout)
    if timeout is not None:
        raise TypeError("without a group, publish waits for nobody: give group=, or no timeout")
    return session.agent.publish(name, _values.encode(session, value))


def fetch(
    name: str, *, newer_than: int | None = None, into: Any = None, timeout: float | None = None
) -> tuple[int, Any]:
    """Returns the newest version of `name` and its value, once there is one.

    Args:
        name: The name that it was published under.
        newer_than: Waits for a version above this one.
        into: A tensor or an array, or dicts and lists of them, with the keys, shapes and dtypes of
            the value. It is written in place once the version is whole, and is then returned.
        timeout: Seconds for the wait and the transfer; by default, the join timeout. A transfer
            gets at least a second, and the next fetch keeps what has arrived.

    Raises:
        WorkerLost: No live worker holds the newest version, and its publisher is lost.
        Timeout: No such version was published, or it had yet to arrive.
        ValueError: `into` does not match. The message names the key, and nothing was written.
    """
    session = _process_state.current()
    _check_name(name)
    if newer_than is not None and not hasattr(newer_than, "__index__"):
        raise TypeError(f"newer_than is {newer_than!r}: give a version, or None")
    above = operator.index(newer_than or 0)
    if above < 0 or above.bit_length() > _VERSION_BITS:
        raise ValueError(f"newer_than is {above}: give a version, or 0 for any")
    if into is not None:
        _in_place.check_target(into)
    seconds = float(_process_state.seconds(timeout))
    version, sharded, shards = session.agent.fetch(name, above, seconds)
    with _cuda.keeping_on_host(into is not None):
        values = [_values.decode(session, each, f'the publisher of "{name}"') for each in shards]
    value = _shards.join(values) if sharded else values[0]
    if into is None:
        return version, _shards.assemble(value) if sharded else value
    _in_place.write(into, value, f'version {version} of "{name}"')
    return version, into


def unpublish(name: str) -> None:
    """Frees the versions of `name` in every worker, once the fetches under way have ended.

    A later fetch waits for the next `publish`, whose version follows the last.
    """
    session = _process_state.current()
    _check_name(name)
    session.agent.unpublish(name)
