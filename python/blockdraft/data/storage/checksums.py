"""Tells whether files are as they were: since they were written, and while they are read."""

import zlib
from pathlib import Path
from typing import NamedTuple

from blockdraft.data.keys import samples_of

_BLOCK_BYTES = 1 << 20


def checksum(path: Path, *, whole: bool) -> int:
    """A CRC-32 of all the file's bytes, or of evenly spread samples."""
    value = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b"") if whole else samples_of(file, path.stat().st_size):
            value = zlib.crc32(block, value)
    return value


class Stamp(NamedTuple):
    inode: int
    size: int
    time: int


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
