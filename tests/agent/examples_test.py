"""The C examples, run as their comments say."""

import re

import pytest
from support.command import binary, rankwire, succeed


def test_hello():
    output = succeed("run", "-n", 2, "--", binary("examples/hello"))
    assert sorted(output.splitlines()) == ["[0] hello, worker0", "[1] hello, worker1"]


def test_hello_alone_says_whom_it_lacks():
    done = rankwire("run", "-n", 1, "--", binary("examples/hello"))
    assert done.returncode == 1
    assert re.search(r"\[0\] .*rank 1", done.stderr)


@pytest.mark.parametrize("workers", [1, 4])
def test_demo_prints_the_table_and_counts_the_primes(workers):
    output = succeed("run", "-n", workers, "--", binary("examples/demo"))
    rows = re.findall(r"\[0\] (\d) +worker\1 +127\.0\.0\.1 +\d+ +RUNNING\n", output)
    assert rows == [str(rank) for rank in range(workers)]
    counts = [int(count) for count in re.findall(r"found (\d+) primes", output)]
    assert (len(counts), sum(counts)) == (workers, 5_761_455)
    assert output.endswith("5761455 primes below 100000000: correct\n")


@pytest.mark.parametrize("workers", [2, 4])
def test_survive_names_the_killed_worker_and_repeats_its_step(workers):
    flags = ["-n", workers, "--elastic", "--max-restarts", 0]
    output = succeed("run", *flags, "--", binary("examples/survive"))
    survivors = [str(rank) for rank in range(workers) if rank != 1]
    assert "[1] step 2: worker1 is killed" in output
    assert sorted(re.findall(r"\[(\d)\] step 2: .*worker1.* lost", output)) == survivors
    steps = re.findall(r"step (\d): done by the (\d) workers of generation (\d)", output)
    assert [tuple(map(int, step)) for step in steps] == [
        *((step, workers, 1) for step in (0, 1)),
        *((step, workers - 1, 2) for step in (2, 3, 4)),
    ]
    assert sorted(re.findall(r"\[(\d)\] 78498 primes below 1000000: correct", output)) == survivors
