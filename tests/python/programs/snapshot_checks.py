"""Snapshots, and collectives of large values, in a healthy job."""

import copy
import gc
import os
import types
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scenario import wait_until
from weights import KIB, MIB, evolve, layer, memory_files, model, same

import rankwire
from rankwire import fetch, publish, rpc_async, rpc_sync, unpublish


def everywhere(function, *args):
    return [future.wait() for future in [rpc_async(rank, function, args) for rank in range(3)]]


def publish_on(rank, name, value):
    return rpc_sync(rank, publish, (name, value))


def publish_model(name, seed, layers):
    return publish(name, model(seed, layers))


def fetches_model(name, seed, layers):
    return same(fetch(name)[1], model(seed, layers))


@pytest.fixture
def name(request):
    return request.node.name


@pytest.fixture
def memory():
    """Gives, for each rank, the bytes in each memfd that is new since the test began."""
    everywhere(lambda: [rpc_sync(rank, int) for rank in range(3)])  # Connections have memfds too.
    everywhere(gc.collect)
    before = set().union(*everywhere(memory_files))
    return lambda: [
        [size for inode, size in files.items() if inode not in before]
        for files in everywhere(memory_files)
    ]


def test_versions_count_from_1_and_a_fetch_waits_for_a_newer_one(name):
    first = rpc_async(1, fetch, (name,))
    third = rpc_async(2, fetch, (name,), {"newer_than": 2})
    assert publish(name, "a") == 1
    assert first.wait() == (1, "a")
    assert publish(name, "b") == 2
    assert fetch(name) == fetch(name, newer_than=np.int64(1)) == (2, "b")
    assert not third.done()
    assert publish(name, "c") == 3
    assert third.wait() == (3, "c")
    assert rpc_sync(1, fetch, (name,), {"newer_than": 1}) == (3, "c")


def test_publishers_of_one_name_share_its_versions(name):
    def publish_ten():
        rank = rankwire.me().rank
        return {publish(name, model((rank, step), 1)): (rank, step) for step in range(10)}

    seeds = {version: seed for each in everywhere(publish_ten) for version, seed in each.items()}
    assert sorted(seeds) == list(range(1, 31))
    assert everywhere(fetches_model, name, seeds[30], 1) == [True] * 3


def test_publish_copies_the_value(name):
    value = model(0, 2)
    publish(name, value)
    value["layer0"][:] = 0
    assert everywhere(fetches_model, name, 0, 2) == [True] * 3


def test_a_timeout_of_0_polls(name):
    with pytest.raises(rankwire.Timeout, match=f'fetching "{name}".*publish'):
        fetch(name, timeout=0)
    publish_on(1, name, "first")

    def poll():
        try:
            return fetch(name, timeout=0) == (1, "first")
        except rankwire.Timeout as error:
            assert "had yet to come" in str(error)

    wait_until(poll)
    with pytest.raises(rankwire.Timeout, match="newer version"):
        fetch(name, newer_than=1, timeout=0)


def test_after_unpublish_a_fetch_waits_for_the_next_version(name):
    with pytest.raises(rankwire.Error, match="nobody has published it"):
        unpublish(name)
    publish_on(1, name, "old")
    assert fetch(name) == (1, "old")
    rpc_sync(2, unpublish, (name,))
    unpublish(name)
    with pytest.raises(rankwire.Timeout):
        fetch(name, timeout=0)
    assert publish_on(2, name, "new") == 2
    assert fetch(name) == (2, "new")


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        (b"bytes", TypeError, "a str, not bytes"),
        ("", rankwire.Error, "1 to 255 bytes"),
        ("é" * 128, rankwire.Error, "1 to 255 bytes"),
        ("a\033[2J", rankwire.Error, "without control characters"),
        ("a\0b", ValueError, "null"),
        ("rankwire.mine", rankwire.Error, "reserved"),
    ],
)
def test_a_bad_name_is_refused(bad, kind, message):
    for use in (lambda: publish(bad, 1), lambda: fetch(bad), lambda: unpublish(bad)):
        with pytest.raises(kind, match=message) as caught:
            use()
        assert "\033" not in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ({"newer_than": -1}, ValueError, "newer_than is -1"),
        ({"newer_than": 2**64}, ValueError, "give a version"),
        ({"newer_than": 1.0}, TypeError, "newer_than is 1.0"),
        ({"timeout": -1}, ValueError, "timeout is -1"),
        ({"timeout": float("nan")}, ValueError, "timeout is nan"),
        ({"timeout": "1"}, TypeError, "number of seconds"),
        ({"into": 0}, TypeError, "cannot be written in place"),
        ({"into": types.SimpleNamespace(state_dict=dict)}, TypeError, r"give its state_dict\(\)"),
    ],
)
def test_a_bad_argument_is_refused_without_waiting(mistake, kind, message):
    with pytest.raises(kind, match=message):
        fetch("never published", **mistake)


def test_a_value_that_cannot_be_sent_makes_no_version(name):
    with pytest.raises(rankwire.SerializationError, match=r"RRef.*to_here\(\)"):
        publish(name, {"table": rankwire.RRef(1)})
    with pytest.raises(rankwire.SerializationError, match="generator"):
        publish(name, (each for each in ()))
    assert publish(name, 1) == 1


def test_empty_and_odd_values_arrive(name):
    for value in (None, b"", "", {}, [[]], bytes(MIB), bytearray(300 * KIB)):
        version = publish_on(1, name, value)
        assert fetch(name) == (version, value)
    arrays = {
        "empty": np.zeros((0, 3)),
        "scalar": np.array(1.5),
        "column": layer(0).reshape(1024, -1)[:, 3],
        "fortran": np.asfortranarray(layer(1).reshape(512, -1)),
        **{index: np.full(700, index) for index in range(300)},
    }
    publish(name, arrays)
    assert rpc_sync(1, lambda: same(fetch(name)[1], arrays))


def checksums(value):
    return [(key, array.size, zlib.crc32(array)) for key, array in value.items()]


def follow(name, last):
    """Returns the checksums of the versions that it saw. Some it keeps, and some it writes to."""
    version, seen, kept = 0, {}, {}
    while version < last:
        version, value = fetch(name, newer_than=version)
        seen[version] = checksums(value)
        if len(seen) % 7 == 0:
            kept[version] = value
        elif len(seen) % 3 == 0:
            for array in value.values():
                array[::1000] = 0
    assert all(checksums(value) == seen[version] for version, value in kept.items())
    return seen


def follow_in_threads(name, last):
    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(follow, [name] * 3, [last] * 3))


def test_each_fetch_is_one_whole_version_however_fast_the_publisher_is(name):
    last = 200
    followers = [rpc_async(rank, follow, (name, last)) for rank in (0, 1)]
    threads = rpc_async(2, follow_in_threads, (name, last))
    values = evolve(1)
    published = {}
    for version in range(1, last + 1):
        published[version] = checksums(value := next(values))
        assert publish(name, value) == version
    for seen in [*(each.wait() for each in followers), *threads.wait()]:
        assert last in seen
        assert seen == {version: published[version] for version in seen}
    unpublish(name)


def test_a_version_is_whole_whichever_came_before_it_and_whoever_publishes(name):
    def fetched():
        return checksums(fetch(name)[1])

    for step, value in zip(range(120), evolve(2), strict=False):
        publish_on(step // 20 % 3, name, value)
        for rank in range(3):
            if step % (rank + 1) == 0:
                assert rpc_sync(rank, fetched) == checksums(value), (step, rank)
    unpublish(name)


def test_a_result_is_its_owners_alone(name):
    rpc_sync(1, publish_model, (name, 0, 2))
    kept, written = fetch(name)[1], fetch(name)[1]
    written["layer0"][:] = 7
    assert everywhere(fetches_model, name, 0, 2) == [True] * 3
    for seed in range(1, 5):
        rpc_sync(1, publish_model, (name, seed, 2))
        assert fetches_model(name, seed, 2)
    unpublish(name)
    assert same(kept, model(0, 2))
    assert same(written, {**kept, "layer0": np.full(MIB, 7)})


def test_a_forked_child_keeps_a_result_that_its_parent_has_dropped(name):
    rpc_sync(1, publish_model, (name, 0, 2))
    value = fetch(name)[1]
    gate, opener = os.pipe()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        status = 1
        try:
            os.close(opener)
            os.read(gate, 1)
            for use in (lambda: publish(name, 1), lambda: fetch(name), lambda: unpublish(name)):
                with pytest.raises(rankwire.Error, match="fork"):
                    use()
            assert same(value, model(0, 2))
            del value
            status = 0
        finally:
            os._exit(status)
    try:
        shared = value.pop("layer0")
        del value
        for seed in range(1, 5):
            rpc_sync(1, publish_model, (name, seed, 2))
            assert fetches_model(name, seed, 2)
        unpublish(name)
    finally:
        os.close(opener)
        os.close(gate)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(shared, model(0, 1)["layer0"])


def test_a_worker_has_at_most_two_copies_and_none_after_unpublish(name, memory):
    for seed in range(20):
        rpc_sync(1, publish_model, (name, seed, 4))
        assert everywhere(fetches_model, name, seed, 4) == [True] * 3
    wait_until(lambda: all(4 * MIB <= sum(each) < 8.1 * MIB for each in memory()))
    unpublish(name)
    wait_until(lambda: memory() == [[]] * 3)


def mapped_bytes():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "/memfd:rankwire-" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_keeping_one_array_of_each_version_keeps_only_that(name, memory):
    before = mapped_bytes()
    kept = []
    for seed in range(6):
        rpc_sync(1, publish_model, (name, seed, 4))
        kept.append(fetch(name)[1]["layer2"])
    unpublish(name)
    wait_until(lambda: sum(memory()[0]) < 6.1 * MIB and memory()[1:] == [[], []])
    wait_until(lambda: mapped_bytes() - before < 6.1 * MIB)
    assert all(np.array_equal(each, model(seed, 3)["layer2"]) for seed, each in enumerate(kept))
    kept.clear()
    wait_until(lambda: memory() == [[]] * 3)


def test_many_kept_results_do_not_take_a_descriptor_each(name, memory):
    kept = []
    for seed in range(100):
        publish(name, layer(seed, 200 * KIB))
        kept.append(fetch(name)[1])
    unpublish(name)
    wait_until(lambda: len(memory()[0]) < 75)
    assert all(np.array_equal(each, layer(seed, 200 * KIB)) for seed, each in enumerate(kept))
    kept.clear()
    wait_until(lambda: memory() == [[]] * 3)


def state():
    tied = np.zeros(4)
    return {
        "first": np.zeros(MIB, np.uint8),
        "layers": [np.zeros((6, 4))[::2].T, (np.zeros(()), "relu"), np.zeros((0, 2))],
        "step": 0,
        "embedding": tied,
        "head": tied,
    }


def trained_state():
    return {
        "first": layer(0),
        "layers": [np.arange(12.0).reshape(4, 3), (np.array(2.5), "relu"), np.zeros((0, 2))],
        "step": 9,
        "embedding": np.full(4, np.nan),
        "head": np.full(4, np.nan),
    }


def test_into_is_written_in_place(name):
    publish_on(1, name, trained_state())
    target = state()
    first, strided = target["first"], target["layers"][0]
    version, result = fetch(name, into=target)
    assert (version, result is target) == (1, True)
    np.testing.assert_equal(target, trained_state())
    assert target["first"] is first
    assert target["layers"][0] is strided
    assert not strided.base[1::2].any()
    publish_on(1, name, layer(1))
    assert fetch(name, into=first)[1] is first
    assert np.array_equal(first, layer(1))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda into: into.pop("head"), "into lacks the key 'head'"),
        (lambda into: into.update(bias=1), "into has the key 'bias', which the value lacks"),
        (lambda into: into.update(head=np.zeros(5)), r"'head'\] has the shape \(5,\), not \(4,\)"),
        (lambda into: into.update(head=np.zeros(4, "f4")), r"'head'\] has the dtype float32"),
        (lambda into: into.update(head=None), r"'head'\] is a NoneType, not a numpy.ndarray"),
        (lambda into: into.update(step=np.zeros(())), r"'step'\] is a numpy.ndarray, not a int"),
        (lambda into: into["layers"].pop(), r"'layers'\] has 2 items, not 3"),
        (lambda into: read_only(into["head"]), r"'embedding'\] is read-only"),
        (
            lambda into: into["layers"].__setitem__(1, (np.zeros(()), "gelu")),
            r"\['layers'\]\[1\]\[1\] differs",
        ),
        (lambda into: None, r"'head'\] is tied to into\['embedding'\], and their values differ"),
    ],
)
def test_a_mismatch_names_the_key_and_writes_nothing(change, message):
    publish("misfit", {**trained_state(), "head": np.ones(4)})
    target = state()
    change(target)
    before = copy.deepcopy(target)
    with pytest.raises(ValueError, match=f'"misfit" does not fit.*nothing was written.*{message}'):
        fetch("misfit", into=target)
    np.testing.assert_equal(target, before)


def test_large_and_small_values_meet_in_a_collective_and_leave_no_memory(memory):
    def exchange():
        values = [model(0, 3), {"small": np.arange(3)}, {"bytes": layer(1).tobytes() * 2}]
        rank = rankwire.me().rank
        gathered = rankwire.all_gather(values[rank], name="large")
        assert [same(*pair) for pair in zip(gathered, values, strict=True)] == [True] * 3
        gathered[0]["layer0"][:] = rank
        for root in range(3):
            assert same(rankwire.broadcast(values[rank], root, name="large"), values[root])
        assert (gathered[0]["layer0"] == rank).all()

    for _ in range(3):
        everywhere(exchange)
    wait_until(lambda: memory() == [[]] * 3)


def test_a_large_collective_that_times_out_leaves_no_trace(memory):
    with pytest.raises(rankwire.Timeout) as caught:
        rankwire.all_gather(model(0, 2), 0.05, name="lonely")
    assert caught.value.ranks == (1, 2)
    wait_until(lambda: memory() == [[]] * 3)
    gather = lambda: rankwire.all_gather(model(1, 2), name="lonely")[0]  # noqa: E731
    assert everywhere(lambda: same(gather(), model(1, 2))) == [True] * 3


def test_a_mask_is_not_dropped():
    publish("masked", np.ma.array([1.0, 2.0], mask=[False, True]))
    with pytest.raises(ValueError, match="into has no mask"):
        fetch("masked", into=np.zeros(2))
