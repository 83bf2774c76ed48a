"""Keeps the checksums of a run's rows. Those of large files tell an edit from a touch, also while the run goes on."""

import json
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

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


def _is_edited(file: "WatchedFile", entry: _Entry) -> bool:
    """A file that is as recorded takes the recorded checksum. One of another name is for the engine to judge."""
    if file.path.name != entry.name:
        return False
    if (file.size, file.modified) == (entry.size, entry.modified):
        if entry.checksum is not None:
            file.assume(entry.checksum)
        return False
    if entry.checksum is None or file.size != entry.size:
        warn(f"{file.path} was rewritten, or touched before its checksum was known. Only a sample is compared.")
        return False
    say(f"Checking {file.path}, which has another modification time")
    while file.hash_block():
        pass
    return file.checksum != entry.checksum


class _Loaded(NamedTuple):
    """All the rows that are in memory, whatever their batches and integer types."""

    tokens: int = 0
    ids: int = 0
    mask: int = 0

    def with_chunk(self, chunk: Chunk) -> "_Loaded":
        ids = np.asarray(chunk["ids"][chunk["id_offsets"][0] : chunk["id_offsets"][-1]]).astype("<i4")
        mask = np.asarray(chunk["mask"][chunk["mask_offsets"][0] : chunk["mask_offsets"][-1]]).astype("i1")
        return _Loaded(self.tokens + len(ids), zlib.crc32(ids.data, self.ids), zlib.crc32(mask.data, self.mask))


class FileChecksums:
    def __init__(self, chunks: list[Chunk], out: Path, *, records: bool) -> None:
        """Only one process of a run `records` them."""
        self._files = list(dict.fromkeys(ids.file for each in chunks if isinstance(ids := each["ids"], StoredArray)))
        loaded = (each for each in chunks if not isinstance(each["ids"], StoredArray))
        self._loaded = reduce(_Loaded.with_chunk, loaded, _Loaded())
        self._path, self._records = out / run_rows.FOLDER / RECORD, records
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._hash_the_rest)

    def require_as_recorded(self, *, extends: bool) -> None:
        """For a run that resumes. The engine compares the rows too, but of large data only a sample."""
        loaded, entries = self._recorded()
        edited = [str(file.path) for file, entry in zip(self._files, entries, strict=False) if _is_edited(file, entry)]
        if edited or (loaded.tokens == self._loaded.tokens and loaded != self._loaded):
            change = f"{edited[0] if edited else '--data'} has other content than when the run began."
            if not extends:
                raise UserError(f"{change} Restore it to resume, or add --extend to go on with the new rows.")
            warn(f"{change} The run goes on with the new rows.")

    def hash_the_start(self) -> None:
        hashed = 0
        for size in self._hashed_blocks():
            if (hashed := hashed + size) >= BYTES_HASHED_AT_START:
                return

    def start(self) -> None:
        """In the process that records, once the engine has accepted the rows."""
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

    def _recorded(self) -> tuple[_Loaded, list[_Entry]]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (record := json.loads(self._path.read_bytes()))["format_version"] == FORMAT:
                return _Loaded(**record["loaded"]), [_Entry(**each) for each in record["files"]]
        return _Loaded(), []

    def _save(self) -> None:
        if self._records:
            record = {"loaded": self._loaded._asdict(), "files": [_Entry.of(file)._asdict() for file in self._files]}
            with suppress(OSError):  # a full disk is reported by what the run cannot do without
                store.write_json(self._path, {"format_version": FORMAT, **record})
