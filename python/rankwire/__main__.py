"""The `rankwire` command, which is a native program inside this package."""

import contextlib
import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _offer_packaged_nccl() -> None:
    """Makes the command load the NCCL that `rankwire.nccl` would."""
    with contextlib.suppress(ImportError):
        package = importlib.util.find_spec("nvidia.nccl")
        if package is not None and package.submodule_search_locations:
            folder = str(Path(package.submodule_search_locations[0], "lib"))
            folders = filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])
            os.environ["LD_LIBRARY_PATH"] = ":".join(folders)


def main() -> NoReturn:
    # Python ignores these signals, and the command and its workers would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if sys.argv[1:2] == ["doctor"]:
        _offer_packaged_nccl()
    if sys.argv[1:2] == ["run"]:
        os.environ["RANKWIRE_PYTHON"] = sys.executable  # For a script or a module.
    os.execv(Path(__file__).parent / "bin/rankwire", ["rankwire", *sys.argv[1:]])


if __name__ == "__main__":
    main()
