"""The memory that a publisher and a fetcher hold after many versions, beside their models."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from bench.report import Figures
from bench.snapshots import rank, weights
from bench.snapshots.job import Job, on_hosts, on_this_host

VERSIONS = 100

_MEMFD_MAPPING = re.compile(r"^\S+ \S+ \S+ \S+ (\d+) +/memfd:.*?^Rss: +(\d+)", re.M | re.S)


def _held() -> tuple[int, int]:
    """This process's bytes in memfds, each counted once, and its anonymous resident bytes."""
    files: dict[int, int] = {}
    # For a file that is mapped but no longer open, only its resident pages can be counted.
    for inode, kib in _MEMFD_MAPPING.findall(Path("/proc/self/smaps").read_text()):
        files[int(inode)] = files.get(int(inode), 0) + int(kib) * 1024
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(link.readlink()).startswith("/memfd:"):
                status = link.stat()
                files[status.st_ino] = status.st_blocks * 512
    anonymous = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
    return sum(files.values()), int(anonymous) * 1024


def _growth(job: Job, size: int) -> Figures:
    job.join(rank.join)
    job.run(job.ranks, rank.make_model, size)
    before = job.run(job.ranks, _held)
    for version in range(VERSIONS):
        job.run([0], rank.change)
        job.run([0], rank.publish)
        job.run([1], rank.fetch, version, True)
        sums = job.run(job.ranks, rank.checksums)
        weights.require_equal(sums[0], sums)
    after = job.run(job.ranks, _held)
    figures = {}
    for each, role in enumerate(("publisher", "fetcher")):
        figures[role] = (sum(after[each]) - sum(before[each])) / size
        figures[f"{role}_memfds"] = (after[each][0] - before[each][0]) / size
    return figures


def on_two_hosts(size: int) -> Figures:
    with on_hosts(2, None) as (job, _):
        return _growth(job, size)


def on_one_host(size: int) -> Figures:
    """A memfd that both have open counts for each."""
    with on_this_host(2) as job:
        return _growth(job, size)
