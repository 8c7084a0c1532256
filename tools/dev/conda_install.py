"""Usage: conda_install PREFIX SPEC...

A process of its own, because py-rattler is not importable until `./dev` has installed it.
"""

from __future__ import annotations

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def _install(prefix: str, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], sys.argv[2:]))
    # py-rattler's threads outlive the call, and now and then crash an interpreter that is exiting.
    os._exit(0)
