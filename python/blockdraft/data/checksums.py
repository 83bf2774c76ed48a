"""Tells whether files are as they were: since they were written, and while they are read."""

import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from blockdraft.console import warn
from blockdraft.data.keys import samples_of
from blockdraft.errors import UserError

SECONDS_BETWEEN_CHECKS = 1.0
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


class MappedFiles:
    """Watches files that are mapped into memory. Removing or replacing one is harmless, and writing to it is not."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: stamp_of(path) for path in paths}
        self._next_check = 0.0

    def check(self) -> None:
        """It does nothing if called again soon, since a network file system may be slow to answer for many files."""
        if (began := time.monotonic()) < self._next_check:
            return
        for path, before in self._stamps.items():
            now = stamp_of(path)
            if not before or not now or now.inode != before.inode or now == before:
                continue
            if now.size != before.size:
                raise UserError(
                    f"{path} was changed while the run was reading it. Restore it, and run the same command to resume."
                )
            # Not an error, because clusters that purge old files lead their users to touch them.
            warn(f"{path} was touched or edited. If it was edited, the run now trains on the new rows.")
            self._stamps[path] = now
        self._next_check = began + max(SECONDS_BETWEEN_CHECKS, 100 * (time.monotonic() - began))
