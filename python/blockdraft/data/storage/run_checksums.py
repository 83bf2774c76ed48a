"""Keeps the checksums of a run's rows. Those of large files tell an edit from a touch, also while the run goes on."""

import json
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from blockdraft.console import say, warn
from blockdraft.data.chunks import Chunk
from blockdraft.data.storage import run_rows, store
from blockdraft.data.storage.checksums import checksum
from blockdraft.data.storage.stored_arrays import StoredArray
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
    checksum: int | None  # the engine's, once the run has read the whole file
    manifest_checksum: int | None = None  # known from the start for a file that blockdraft wrote


def _is_same(file: "WatchedFile", entry: _Entry) -> bool | None:
    """None if that cannot be told. A file with the recorded size and time takes the recorded checksum."""
    if file.size != entry.size:
        return False
    if file.modified == entry.modified:
        if entry.checksum is not None:
            file.assume(entry.checksum)
        return True
    if entry.checksum is None and entry.manifest_checksum is None:
        return None
    say(f"Checking {file.path}, which has another modification time")
    if entry.checksum is None:
        return checksum(file.path, whole=True) == entry.manifest_checksum
    while file.hash_block():
        pass
    return file.checksum == entry.checksum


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
        self._manifest_checksums = store.manifest_checksums(file.path for file in self._files)
        loaded = (each for each in chunks if not isinstance(each["ids"], StoredArray))
        self._loaded = reduce(_Loaded.with_chunk, loaded, _Loaded())
        self._path, self._records = out / run_rows.FOLDER / RECORD, records
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._hash_the_rest)

    def require_as_recorded(self, *, extends: bool) -> None:
        """For a run that resumes. The engine compares the rows too, but of large data only a sample."""
        if change := self._change():
            if not extends:
                raise UserError(f"{change} Restore it to resume, or add --extend to go on with the rows as they are.")
            warn(f"{change} The run goes on with the rows as they are.")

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

    def _change(self) -> str | None:
        """The first sign that the rows may not be the recorded ones. The engine notices another number of tokens."""
        if not (recorded := self._recorded()):
            if self._files and self._records:
                warn(f"{self._path} is missing or damaged, so only a sample of the rows is compared with the run's.")
            return None
        loaded, entries = recorded
        if len(entries) != len(self._files):
            return "--data has other files than when the run began."
        if loaded.tokens == self._loaded.tokens and loaded != self._loaded:
            return "--data has other content than when the run began."
        for file, entry in zip(self._files, entries, strict=True):
            is_same = _is_same(file, entry)
            if is_same is False:
                return f"{file.path} has other content than when the run began."
            if is_same is None and self._records:  # another process may have its own copy, with its own time
                return (
                    f"{file.path} has another modification time, and the run stopped before it had that file's "
                    "checksum, so an edit cannot be told from a touch or a copy."
                )
        return None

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

    def _recorded(self) -> tuple[_Loaded, list[_Entry]] | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (record := json.loads(self._path.read_bytes()))["format_version"] == FORMAT:
                return _Loaded(**record["loaded"]), [_Entry(**each) for each in record["files"]]
        return None

    def _save(self) -> None:
        if self._records:
            entries = (
                _Entry(file.path.name, file.size, file.modified, file.checksum, self._manifest_checksums.get(file.path))
                for file in self._files
            )
            record = {"loaded": self._loaded._asdict(), "files": [entry._asdict() for entry in entries]}
            with suppress(OSError):  # a full disk is reported by what the run cannot do without
                store.write_json(self._path, {"format_version": FORMAT, **record})
