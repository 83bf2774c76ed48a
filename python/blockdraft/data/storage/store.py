"""Folders of token rows, as `datasets.load_from_disk` opens them, with a manifest of our own.

New rows are written beside the old ones, and replace them only once they are complete.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from blockdraft.console import say, warn
from blockdraft.data.keys import key_of
from blockdraft.data.rows import Counts, Row
from blockdraft.data.storage.checksums import checksum
from blockdraft.errors import UserError

FORMAT = 1
MANIFEST = "blockdraft.json"
SKIPPED = "skipped.jsonl"
JOURNAL = "replies.journal"

BATCH_TOKENS = 1 << 18
FILE_BYTES = 500 << 20
CHECKED_WHOLE_BYTES = 256 << 20
_FILES = "data-*-of-*.arrow"
# A manifest of the first release has only these, and no checksum.
_UNCHECKED_ENTRIES = frozenset({"rows_format", "command", "key", "files", "sources"})
SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "conversation": pa.uint64(),
        "cut_off": pa.bool_(),
    }
)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value, indent=indent) + "\n")
    draft.replace(path)


def write_dataset_state(folder: Path, key: str) -> None:
    """What `datasets.load_from_disk` needs besides the rows."""
    write_json(folder / "dataset_info.json", {})
    state = dict.fromkeys(("_format_columns", "_format_type", "_split"))
    state |= {"_fingerprint": key[:16], "_format_kwargs": {}, "_output_all_columns": False}
    files = [{"filename": path.name} for path in sorted(folder.glob(_FILES))]
    write_json(folder / "state.json", state | {"_data_files": files})


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    damaged = UserError(f"{path} is damaged. Remove the folder, or name another.")
    try:
        manifest = dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError):
        raise damaged from None
    if manifest and manifest.get("rows_format") != FORMAT:
        raise UserError(f"{folder} holds rows of another format than {FORMAT}. A newer blockdraft may have made it.")
    if not manifest.keys() <= _UNCHECKED_ENTRIES and manifest.pop("checksum", None) != key_of(manifest):
        raise damaged
    return manifest


def folders_of_first_release(cache: Path) -> Iterator[tuple[Path, str]]:
    """Those that it finished in the cache of `train`, each with the name of its source."""
    for path in sorted(cache.glob(f"*/{MANIFEST}")):
        with suppress(UserError, OSError, LookupError, TypeError):
            if (manifest := _manifest(path.parent)).keys() == _UNCHECKED_ENTRIES:
                yield path.parent, manifest["sources"][0]["name"]


def require_finished(folder: Path) -> None:
    if (manifest := _manifest(folder)) and "key" not in manifest:
        raise UserError(f"{folder} is unfinished. Run the same `blockdraft {manifest['command']}` again to finish it.")


def _damaged_file(folder: Path, files: list[Path]) -> Path | None:
    """So that a start stays quick, large files are only sampled, unless they are newer than their manifest.

    The first release recorded sizes and no checksums.
    """
    manifest = _manifest(folder)
    sizes, checksums = manifest.get("files", {}), manifest.get("checksums", {})
    checked, unspent, any_newer = (folder / MANIFEST).stat().st_mtime_ns, CHECKED_WHOLE_BYTES, False
    for path in (path for path in files if path.name in sizes):
        status = path.stat()
        is_newer = status.st_mtime_ns > checked
        whole = is_newer or status.st_size <= unspent
        unspent -= status.st_size * whole
        any_newer |= is_newer
        expected = checksums.get("whole" if whole else "sampled", {}).get(path.name)
        if status.st_size != sizes[path.name] or (expected is not None and expected != checksum(path, whole=whole)):
            return path
    if any_newer and unspent < 0 and {path.name for path in files} >= sizes.keys():
        with suppress(OSError):
            os.utime(folder / MANIFEST)  # a copied folder is then read whole only once
    return None


def manifest_checksums(files: Iterable[Path]) -> dict[Path, int]:
    """Of each whole file that blockdraft wrote into the folders of `files`."""
    checksums: dict[Path, int] = {}
    for folder in {path.parent for path in files}:
        with suppress(UserError, OSError, KeyError):
            checksums |= {folder / name: value for name, value in _manifest(folder)["checksums"]["whole"].items()}
    return checksums


def require_intact(files: list[Path]) -> None:
    """For those of the files that blockdraft wrote."""
    ours = [path for path in files if path.match(_FILES) and path.with_name(MANIFEST).is_file()]
    for folder in dict.fromkeys(path.parent for path in ours):
        if damaged := _damaged_file(folder, [path for path in ours if path.parent == folder]):
            raise UserError(
                f"{damaged} was edited, cut off or damaged after it was written. Copy it again, or run the same "
                f"`blockdraft {_manifest(folder).get('command')}` again. To use it as is, remove {folder / MANIFEST}."
            )


def _batches(rows: Iterable[Row]) -> Iterator[pa.RecordBatch]:
    held: list[Row] = []
    tokens = 0

    def batch() -> pa.RecordBatch:
        columns = zip(*((row.ids, row.mask, row.conversation, row.cut_off) for row in held), strict=True)
        return pa.record_batch(list(map(list, columns)), schema=SCHEMA)

    for row in rows:
        held.append(row)
        tokens += len(row.ids)
        if tokens >= BATCH_TOKENS:
            yield batch()
            held, tokens = [], 0
    if held:
        yield batch()


class RowFolder:
    """Use it within `claim`."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self.draft = path / ".draft"
        self.drafts: list[Path] = []  # the files that `write` has made there

    def finished(self, key: str | None = None) -> list[Counts] | None:
        """The counts, if the folder already holds all its rows intact, and they are those that any `key` stands for."""
        manifest = _manifest(self.path)
        if "key" not in manifest or key not in (None, manifest["key"]):
            return None
        with suppress(KeyError, TypeError, AttributeError):
            files = self.files()
            if {path.name for path in files} == manifest["files"].keys() and not _damaged_file(self.path, files):
                return [Counts(**each) for each in manifest["sources"]]
        warn(f"The rows in {self.path} are damaged, and are made again.")
        return None

    def files(self) -> list[Path]:
        return sorted(self.path.glob(_FILES))

    def write(self, rows: Iterable[Row]) -> None:
        batches = _batches(rows)
        for number, first in enumerate(batches):
            self.drafts.append(self.draft / f"{number:05}.arrow")
            with pa.OSFile(str(self.drafts[-1]), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as out:
                out.write_batch(first)
                while file.tell() < FILE_BYTES and (batch := next(batches, None)):
                    out.write_batch(batch)

    def commit(self, key: str, counts: list[Counts]) -> None:
        self.mark()
        for old in (self.path / "state.json", *self.files()):
            old.unlink(missing_ok=True)
        drafts, self.drafts = self.drafts, []
        files = [path.replace(self.path / f"data-{path.stem}-of-{len(drafts):05}.arrow") for path in drafts]
        (self.draft / SKIPPED).replace(self.path / SKIPPED)
        write_dataset_state(self.path, key)
        self.mark(
            key=key,
            files={path.name: path.stat().st_size for path in files},
            checksums={
                kind: {path.name: checksum(path, whole=kind == "whole") for path in files}
                for kind in ("whole", "sampled")
            },
            sources=list(map(asdict, counts)),
        )

    def mark(self, **details: object) -> None:
        manifest = {"rows_format": FORMAT, "command": self.command, **details}
        write_json(self.path / MANIFEST, manifest | {"checksum": key_of(manifest)})


@contextmanager
def reporting_deletion(cache: Path) -> Iterator[None]:
    """Around code that uses the cache, in which any file can go missing at any moment."""
    try:
        yield
    except (OSError, UserError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if (
            not isinstance(cause, OSError)
            or cause.errno not in (errno.ENOENT, errno.ESTALE)
            or str(cache) not in str(cause)
        ):
            raise
        raise UserError(
            f"The cache in {cache} was deleted while it was in use. Run the same command again, which makes what is "
            "missing. If something keeps clearing that folder, name another with --cache-dir."
        ) from error


@contextmanager
def claim(path: Path, command: str) -> Iterator[RowFolder]:
    """Refuses a folder that holds anything but `command`'s own output, and waits for any other process that has it.

    The folders of `train` are in the cache, where nothing is the user's and whatever is damaged can be made again.
    """
    is_cache = command == "train"
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Name a folder for the rows.")
    ours = (".lock", f".{MANIFEST}")
    if not is_cache and path.exists() and any(each.name not in ours for each in path.iterdir()):
        made_by = _manifest(path).get("command")
        if made_by != command:
            content = f"the output of `blockdraft {made_by}`" if made_by else "other files"
            raise UserError(f"{path} already holds {content}. Name a new or empty folder.")
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    folder, lock = RowFolder(path, command), FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is writing {path}")
        lock.acquire()
    try:
        try:
            is_marked = bool(_manifest(path))
        except UserError:
            if not is_cache:
                raise
            warn(f"The rows in {path} are damaged, and are made again.")
            is_marked = False
        if not is_marked:
            folder.mark()
        shutil.rmtree(folder.draft, ignore_errors=True)
        folder.draft.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder.draft, ignore_errors=True)
        if is_new and not is_cache and {each.name for each in path.iterdir()} <= {MANIFEST, *ours}:
            shutil.rmtree(path)
        lock.release()
