"""The files in the releases' archives, by "release/kind/case/name"."""

import tarfile
from pathlib import Path

RELEASES = ("released_1", "released_2")
FILES = {}
for release in RELEASES:
    with tarfile.open(Path(__file__).parents[1] / "checkpoints" / release / "saved.tar.xz") as tar:
        FILES |= {f"{release}/{member.name}": tar.extractfile(member).read() for member in tar}
