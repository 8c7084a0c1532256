"""The `rankwire` command, which is a native program inside this package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these signals, and the command and its workers would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/rankwire", ["rankwire", *sys.argv[1:]])


if __name__ == "__main__":
    main()
