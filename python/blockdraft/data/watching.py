"""Keeps the checksums of the large files that a run reads in place, which tell an edited file from a touched one."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from blockdraft.console import say, warn
from blockdraft.data import run_rows, store
from blockdraft.data.chunks import Chunk
from blockdraft.data.stored_arrays import StoredArray
from blockdraft.errors import UserError

if TYPE_CHECKING:
    from blockdraft._engine import WatchedFile

FORMAT = 1
RECORD = "checksums.json"
# The rest is read while the run trains.
BYTES_HASHED_AT_START = 1 << 30


class _Entry(NamedTuple):
    """It has no folder, since the run may resume on another machine."""

    name: str
    size: int
    modified: int
    checksum: int | None

    @classmethod
    def of(cls, file: "WatchedFile") -> Self:
        return cls(file.path.name, file.size, file.modified, file.checksum)


class FileChecksums:
    def __init__(self, chunks: list[Chunk], out: Path, *, records: bool) -> None:
        """Only one process of a run `records` them."""
        self._files = list(dict.fromkeys(ids.file for each in chunks if isinstance(ids := each["ids"], StoredArray)))
        self._path, self._records = out / run_rows.FOLDER / RECORD, records
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._hash_the_rest)

    def require_as_recorded(self, *, extends: bool) -> None:
        """For a run that resumes. The engine compares the rows too, but of large data only a sample."""
        for file, entry in zip(self._files, self._recorded(), strict=False):
            if (file.path.name, file.size) != (entry.name, entry.size):
                continue
            if entry.checksum is None:
                if file.modified != entry.modified:
                    warn(f"{file.path} was edited or touched before its checksum was known. Only a sample is compared.")
                continue
            if file.modified == entry.modified:
                file.assume(entry.checksum)
                continue
            say(f"Checking {file.path}, which has another modification time")
            while file.hash_block():
                pass
            if file.checksum != entry.checksum:
                change = f"{file.path} has been edited since the run began."
                if not extends:
                    raise UserError(f"{change} Restore it to resume, or add --extend to go on with the new rows.")
                warn(f"{change} The run goes on with the new rows.")

    def hash_the_start(self) -> None:
        hashed = 0
        for size in self._hashed_blocks():
            if (hashed := hashed + size) >= BYTES_HASHED_AT_START:
                return

    def start(self) -> None:
        """Once the engine has accepted the rows."""
        self._save()
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread.ident:
            self._thread.join()
            self._save()

    def _hashed_blocks(self) -> Iterator[int]:
        for file in self._files:
            yield from iter(file.hash_block, 0)

    def _hash_the_rest(self) -> None:
        for file in (each for each in self._files if each.checksum is None):
            with suppress(UserError):  # the run meets it too, when it next reads that file
                while not self._stop.is_set() and file.hash_block():
                    pass
            if self._stop.is_set():
                return
            self._save()

    def _recorded(self) -> list[_Entry]:
        try:
            record = json.loads(self._path.read_bytes())
            return [_Entry(**each) for each in record["files"]] if record["format_version"] == FORMAT else []
        except (OSError, ValueError, LookupError, TypeError):
            return []

    def _save(self) -> None:
        if self._records and (self._files or self._path.exists()):
            entries = [_Entry.of(file)._asdict() for file in self._files]
            with suppress(OSError):  # a full disk is reported by what the run cannot do without
                store.write_json(self._path, {"format_version": FORMAT, "files": entries})
