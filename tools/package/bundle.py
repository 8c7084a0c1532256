"""Makes built programs independent of the toolchain, and of whatever else a process has loaded.

Each library that they take from the toolchain is copied under a name of its own. That alone would
not isolate it: the loader binds symbols by name, first to anything loaded RTLD_GLOBAL, as PyTorch
and Paddle are, and it keeps one STB_GNU_UNIQUE symbol of a name for the whole process. So every
symbol that the copies define is renamed too, wherever it is defined or used.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.dev import pins, process, toolchain

# Debuggers take a suffix that begins with a dot for a compiler's, and still demangle the name.
_SYMBOL_SUFFIX = ".rankwire"

# The symbol versions of libstdc++, libgcc_s and zlib, which a wheel may also take from the system.
_SYSTEM_VERSION = r"(?:GLIBCXX|CXXABI|GCC|ZLIB)_[\w.]+"


def _tool(*command: str | Path) -> str:
    return process.output(command, {**os.environ, "LC_ALL": "C"})


def _libraries(programs: Iterable[Path]) -> dict[str, Path]:
    """Returns the toolchain's libraries that the programs load, by soname."""
    # The user's LD_LIBRARY_PATH and LD_PRELOAD must not decide what is bundled.
    listing = process.output(["ldd", *programs], {"PATH": os.environ["PATH"]})
    found = re.findall(r"^\t(\S+) => (/.*) \(0x\w+\)$", listing, re.MULTILINE)
    paths = {soname: Path(path).resolve() for soname, path in found}
    prefix = toolchain.libraries()
    return {soname: path for soname, path in paths.items() if path.is_relative_to(prefix)}


def _private_soname(soname: str, library: Path) -> str:
    digest = hashlib.sha256(library.read_bytes()).hexdigest()[:8]
    return soname.replace(".so", f"-rankwire-{digest}.so", 1)


def _private_symbols(libraries: Iterable[Path]) -> set[str]:
    symbols = set()
    for line in _tool("nm", "--dynamic", "--portability", *libraries).splitlines():
        if match := re.match(r"([^\s@]+)\S* (\w)( |$)", line):
            name, kind = match[1], match[2]
            # A weak reference to C++ that none of them defines would bind to a stranger's.
            if kind not in "UAwv" or (kind in "wv" and name.startswith("_Z")):
                symbols.add(name)
    return symbols


def _forget_toolchain(file: Path) -> None:
    """OpenSSL would read its configuration from the folder in which it was first installed."""
    prefix = os.fsencode(toolchain.libraries())
    file.write_bytes(file.read_bytes().replace(prefix, b"/nonexistent".ljust(len(prefix), b"/")))


def _elf_hash(name: bytes) -> int:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value


def _rename_versions(file: Path) -> None:
    """Puts the versions of our copies in lower case, where `file` defines or needs them.

    auditwheel goes by the name alone, and would take GLIBCXX_3.4.32 for a need of a new system.
    """
    data = bytearray(file.read_bytes())
    section = 0
    for line in _tool("readelf", "--wide", "--version-info", file).splitlines():
        if heading := re.search(r"Offset: (\w+)", line):
            section = int(heading[1], 16)
        elif entry := re.match(rf" *(\w+): +(Rev: .*)?Name: ({_SYSTEM_VERSION})", line):
            name = entry[3].encode()
            # The hash of the name is first in an Elf64_Vernaux, and at 8 in an Elf64_Verdef.
            at = section + int(entry[1], 16) + (8 if entry[2] else 0)
            struct.pack_into("=I", data, at, _elf_hash(name.lower()))
            start = data.index(b"\0" + name + b"\0") + 1
            data[start : start + len(name)] = name.lower()
    file.write_bytes(data)


def bundle(programs: Mapping[Path, Path], folder: Path) -> list[Path]:
    """Copies each program or shared object to its destination, and its libraries into `folder`.

    Returns the originals of those libraries.
    """
    patchelf = toolchain.conda_prefix("patchelf", pins.PATCHELF) / "bin/patchelf"
    libraries = _libraries(programs)
    sonames = {soname: _private_soname(soname, path) for soname, path in libraries.items()}
    needed = [word for pair in sonames.items() for word in ("--replace-needed", *pair)]
    copies = {**programs, **{path: folder / sonames[name] for name, path in libraries.items()}}

    def copy(source: Path, symbol_map: str) -> None:
        target = copies[source]
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        target.chmod(0o755)
        # strip cannot be trusted with a file that patchelf has rearranged, so it goes first.
        _tool("strip", "--strip-unneeded", target)
        _forget_toolchain(target)
        _rename_versions(target)
        _tool(patchelf, "--rename-dynamic-symbols", symbol_map, target)
        _tool(patchelf, *needed, target)
        rpath = f"$ORIGIN/{os.path.relpath(folder, target.parent)}"
        _tool(patchelf, "--force-rpath", "--set-rpath", rpath, target)
        if ".so" in target.name:
            _tool(patchelf, "--set-soname", target.name, target)

    with tempfile.NamedTemporaryFile("w") as symbol_map:
        for name in sorted(_private_symbols(libraries.values())):
            print(name, name + _SYMBOL_SUFFIX, file=symbol_map)
        symbol_map.flush()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(copy, copies, [symbol_map.name] * len(copies)))
    return list(libraries.values())


def oldest_glibc(files: Iterable[Path]) -> tuple[int, int]:
    """Returns the oldest version of glibc that can load all these files."""
    versions = re.findall(r"Name: GLIBC_(\d+)\.(\d+)", _tool("readelf", "--version-info", *files))
    return max((int(major), int(minor)) for major, minor in versions)
