"""The thread that watches a folder of certificates."""

import contextlib
import re
import signal
from pathlib import Path

from support.command import wait_until


def test_it_does_not_take_the_programs_signals(cluster):
    (member,) = cluster.start().job("vision", "train")

    def watchers():
        statuses = Path(f"/proc/{member.process.pid}/task").glob("*/status")
        with contextlib.suppress(OSError):  # A thread has ended meanwhile.
            return [text for each in statuses if "rw-certs" in (text := each.read_text())]

    (status,) = wait_until(watchers)
    assert int(re.search(r"SigBlk:\s*(\w+)", status)[1], 16) & 1 << (signal.SIGTERM - 1)
