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
