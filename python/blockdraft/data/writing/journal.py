"""Keeps each reply as it ends, so a run that is killed loses none."""

import json
import os
import threading
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from blockdraft.console import warn
from blockdraft.data.rows import Reply, counted

FORMAT = 2


class Entry(NamedTuple):
    key: int
    reply: Reply
    limit: int | None  # the --max-new-tokens that it was written under. Format 1 hashed that into the key.

    def within(self, limit: int) -> Reply | None:
        """The reply under another limit, or None if it would have gone on."""
        own_limit = self.limit or limit
        if limit < min(own_limit, len(self.reply.tokens)):
            return Reply(self.reply.tokens[:limit], cut_off=True)
        return None if self.reply.cut_off and own_limit < limit else self.reply

    @property
    def checksum(self) -> int:
        values = [self.key, *self.reply] + ([] if self.limit is None else [self.limit])
        return zlib.crc32(json.dumps(values).encode())

    def to_line(self) -> bytes:
        values = {"format": FORMAT, "key": self.key, **self.reply._asdict(), "limit": self.limit}
        return json.dumps(values | {"checksum": self.checksum}, separators=(",", ":")).encode() + b"\n"


def _entry_if_intact(line: bytes) -> Entry | None:
    """The first release wrote no checksum. A line whose checksum has a damaged name must not pass for one of those."""
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        values = json.loads(line)
        reply, limit = Reply(values["tokens"], values["cut_off"]), values.get("limit")
        entry = Entry(int(values["key"]), reply, limit)
        is_old = values.keys() == {"format", "key", *Reply._fields} and set(map(type, reply.tokens)) <= {int}
        if values["format"] == (1 if limit is None else FORMAT) and (is_old or values["checksum"] == entry.checksum):
            return entry
    return None


class Journal:
    """An append-only file with one JSON line for each reply, which threads and processes may share.

    Only the lines' offsets are held in memory. Of several lines with one key, the last counts.
    """

    def __init__(self, path: Path) -> None:
        self.has_format_1 = False
        self.cut_lengths_in_format_1: Counter[int] = Counter()
        self._offsets: dict[int, int] = {}
        self._end = 0
        self._threads, self._processes = threading.Lock(), FileLock(path.with_name(f".{path.name}.lock"))
        self._file = path.open("a+b")
        self.add([])

    def get(self, key: int) -> Entry | None:
        if key not in self._offsets:
            return None
        with self._threads:
            self._file.seek(self._offsets.get(key, 0))
            line = self._file.readline()
        entry = _entry_if_intact(line)
        return entry if entry and entry.key == key else None

    def add(self, entries: list[Entry]) -> None:
        lines = {entry.key: entry.to_line() for entry in entries}
        with self._threads, self._processes:
            self._catch_up()
            self._file.writelines(lines.values())
            self._file.flush()
            for key, line in lines.items():
                self._offsets[key] = self._end
                self._end += len(line)

    def close(self) -> None:
        self._file.close()

    def _catch_up(self) -> None:
        """Takes in the lines that other runs wrote, and drops one that a kill left half written."""
        size = self._file.seek(0, os.SEEK_END)
        if size == self._end:
            return
        if size < self._end:  # it was cut since the last call
            self._offsets, self._end = {}, 0
        self._file.seek(self._end)
        damaged = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            if entry := _entry_if_intact(line):
                self._index(entry)
            damaged += not entry
            self._end += len(line)
        self._file.truncate(self._end)
        if damaged:
            lines = counted(damaged, "damaged line")
            warn(f"{self._file.name} has {lines}. Any reply that is missing is written again.")

    def _index(self, entry: Entry) -> None:
        self._offsets[entry.key] = self._end
        if entry.limit is None:
            self.has_format_1 = True
            if entry.reply.cut_off:
                self.cut_lengths_in_format_1[len(entry.reply.tokens)] += 1
