"""Keeps each reply as it ends, so a run that is killed loses none."""

import json
import os
import zlib
from contextlib import suppress
from typing import BinaryIO

from blockdraft.console import warn
from blockdraft.data.rows import Reply, counted

FORMAT = 1


def _checksum(key: int, reply: Reply) -> int:
    return zlib.crc32(json.dumps([key, *reply]).encode())


def _key_if_intact(line: bytes) -> int | None:
    """The first release wrote no checksum. A line whose checksum has a damaged name must not pass for one of those."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        entry = json.loads(line)
        key, reply = entry["key"], Reply(entry["tokens"], entry["cut_off"])
        is_old = entry.keys() == {"format", "key", *Reply._fields} and set(map(type, reply.tokens)) <= {int}
        if entry["format"] == FORMAT and (is_old or entry["checksum"] == _checksum(key, reply)):
            return int(key)
    return None


class Journal:
    """An append-only file with one JSON line for each reply. Only their offsets are held in memory."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._end = 0

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def catch_up(self, file: BinaryIO) -> None:
        """Takes in the lines that earlier runs wrote, and drops one that a kill left half written."""
        if file.seek(0, os.SEEK_END) < self._end:  # it was removed or cut since the last call
            self._offsets, self._end = {}, 0
        file.seek(self._end)
        damaged = 0
        for line in file:
            if not line.endswith(b"\n"):
                break
            if (key := _key_if_intact(line)) is None:
                damaged += 1
            else:
                self._offsets[key] = self._end
            self._end += len(line)
        file.truncate(self._end)
        if damaged:
            warn(f"{file.name} has {counted(damaged, 'damaged line')}. Any reply that is missing is written again.")

    def add(self, file: BinaryIO, key: int, reply: Reply) -> None:
        self._offsets[key] = self._end
        entry = {"format": FORMAT, "key": key, **reply._asdict(), "checksum": _checksum(key, reply)}
        self._end += file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        file.flush()

    def get(self, file: BinaryIO, key: int) -> Reply:
        file.seek(self._offsets[key])
        line = json.loads(file.readline())
        return Reply(line["tokens"], line["cut_off"])
