"""Keeps each reply as it ends, so a run that is killed loses none."""

import json
from contextlib import suppress
from typing import BinaryIO

from blockdraft.data.rows import Reply

FORMAT = 1


class Journal:
    """An append-only file with one JSON line for each reply. Only their offsets are held in memory."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._end = 0

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def catch_up(self, file: BinaryIO) -> None:
        """Takes in the lines that earlier runs wrote, and drops one that a kill left half written."""
        file.seek(self._end)
        for line in file:
            if not line.endswith(b"\n"):
                break
            with suppress(ValueError, KeyError, TypeError):  # a damaged reply is written again
                if (entry := json.loads(line))["format"] == FORMAT and entry.keys() >= set(Reply._fields):
                    self._offsets[entry["key"]] = self._end
            self._end += len(line)
        file.truncate(self._end)

    def add(self, file: BinaryIO, key: int, reply: Reply) -> None:
        self._offsets[key] = self._end
        entry = {"format": FORMAT, "key": key, **reply._asdict()}
        self._end += file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        file.flush()

    def get(self, file: BinaryIO, key: int) -> Reply:
        file.seek(self._offsets[key])
        line = json.loads(file.readline())
        return Reply(line["tokens"], line["cut_off"])
