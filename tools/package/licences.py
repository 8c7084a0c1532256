"""The licences of Rankwire and of the libraries that it bundles."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from tools.dev import toolchain
from tools.dev.process import ROOT, DevError

_HEADING = """\
Rankwire bundles libraries from these conda-forge packages, with their files and symbols renamed.
Each has a folder here with its licence. The recipe of each, at https://github.com/conda-forge,
gives its sources.

"""


def write(libraries: list[Path], folder: Path) -> None:
    """Fills `folder` with our licence, and those of the packages that hold these libraries."""
    prefix = toolchain.libraries()
    bundled = {str(path.relative_to(prefix)) for path in libraries}
    folder.mkdir(parents=True)
    shutil.copyfile(ROOT / "LICENSE", folder / "LICENSE")
    index = _HEADING
    for record in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(record.read_text(encoding="utf-8"))
        if bundled.isdisjoint(package["files"]):
            continue
        texts = [
            *Path(package["extracted_package_dir"]).glob("info/licenses/*"),
            *(prefix / name for name in package["files"] if name.startswith("share/licenses/")),
        ]
        if not texts:
            raise DevError(f"the licence of {package['name']} is gone: delete {prefix}, and retry")
        if package["license"].startswith("GPL-3.0"):
            # GCC's packages hold only their exception to it.
            texts.append(Path(__file__).with_name("GPL-3.0.txt"))
        (folder / package["name"]).mkdir()
        for text in texts:
            shutil.copyfile(text, folder / package["name"] / text.name)
        index += f"{package['name']} {package['version']}: {package['license']}\n"
    (folder / "BUNDLED.txt").write_text(index, encoding="utf-8")
