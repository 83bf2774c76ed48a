"""Hands Arrow files of token rows to the engine. The tokens of large ones stay on disk."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from blockdraft.data.files.containers import ARROW_SUFFIXES, arrow_batches, reading
from blockdraft.data.storage.isolation import call_isolated
from blockdraft.data.storage.stored_arrays import StoredArray, Values, open_watched

# Files of up to this size in all are read into memory, where no later change to them can reach a run.
COPIED_BYTES = 256 << 20


class Chunk(TypedDict):
    """One record batch. Row i has `ids[id_offsets[i]:id_offsets[i + 1]]`."""

    name: str
    first_row: int
    ids: Values
    id_offsets: NDArray[Any]
    mask: Values
    mask_offsets: NDArray[Any]
    conversations: NDArray[Any] | None


class _Place(NamedTuple):
    """Of an array in its file."""

    position: int
    dtype: np.dtype[Any]
    size: int


def _mapped(path: Path) -> pa.Buffer:
    """Only a few pages of each batch are read, so the kernel's read-ahead would multiply what comes from the disk."""
    file = pa.memory_map(str(path)).read_buffer()
    ctypes.CDLL(None).madvise(ctypes.c_void_p(file.address), ctypes.c_size_t(file.size), mmap.MADV_RANDOM)
    return file


def are_large(files: list[Path]) -> bool:
    return sum(path.stat().st_size for path in files) > COPIED_BYTES


def _view(array: pa.Array) -> NDArray[Any]:
    return np.from_dlpack(array)  # to_numpy would spend a second importing pandas


def _is_list(array: pa.Array) -> bool:
    return bool(pa.types.is_list(array.type) or pa.types.is_large_list(array.type)) and not array.null_count


def _views(batch: pa.RecordBatch, name: str, file: pa.Buffer) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """A column's flat values and their offsets, if they can be used where they lie."""
    if batch.schema.get_field_index(name) < 0 or not _is_list(lists := batch[name]):
        return None
    values, offsets = lists.values, _view(lists.offsets)
    if _is_list(values):  # SpecForge nests each row as [1, T]
        if len(values) != len(offsets) - 1 or (offsets != range(len(offsets))).any():
            return None
        values, offsets = values.values, _view(values.offsets)
    if not pa.types.is_integer(values.type) or values.null_count:
        return None
    was_compressed = len(values) > 0 and not 0 <= values.buffers()[1].address - file.address < file.size
    return None if was_compressed else (_view(values), offsets)


def _conversations(batch: pa.RecordBatch) -> NDArray[Any] | None:
    column = batch["conversation"] if batch.schema.get_field_index("conversation") >= 0 else None
    return _view(column) if column is not None and column.type == pa.uint64() and not column.null_count else None


def _chunks_of(
    files: list[Path], limit: int | None, load: Callable[[Path], pa.Buffer]
) -> list[tuple[Chunk, pa.Buffer]]:
    """Each with the bytes of its file, of which its arrays are views."""
    chunks: list[tuple[Chunk, pa.Buffer]] = []
    for path in files:
        with reading(path):
            file, first_row = load(path), 0
            for batch in filter(len, arrow_batches(pa.BufferReader(file))):
                batch.validate()
                ids, mask = _views(batch, "input_ids", file), _views(batch, "loss_mask", file)
                if not ids or not mask:
                    return []
                rows, conversations = min(len(batch), limit or len(batch)), _conversations(batch)
                chunk = Chunk(
                    name=str(path),
                    first_row=first_row,
                    ids=ids[0],
                    id_offsets=ids[1][: rows + 1],
                    mask=mask[0],
                    mask_offsets=mask[1][: rows + 1],
                    conversations=None if conversations is None else conversations[:rows],
                )
                chunks.append((chunk, file))
                first_row += rows
                if limit and not (limit := limit - rows):
                    return chunks
    return chunks


def _places_of(files: list[Path], limit: int | None) -> list[tuple[Chunk, _Place, _Place]]:
    """Each chunk without its ids and its mask, and where those lie. Arrow skips them only in a file that is mapped."""

    def place(values: Values, file: pa.Buffer) -> _Place:
        position = np.asarray(values).ctypes.data - file.address if len(values) else 0
        return _Place(position, values.dtype, len(values))

    return [
        (chunk | {"ids": np.empty(0), "mask": np.empty(0)}, place(chunk["ids"], file), place(chunk["mask"], file))
        for chunk, file in _chunks_of(files, limit, _mapped)
    ]


def _stored_chunks(files: list[Path], limit: int | None) -> list[Chunk]:
    """The files are opened first, so that any later change to them is noticed."""
    watched = {str(file.path): file for file in open_watched(files)}
    chunks = []
    for chunk, ids, mask in call_isolated(_places_of, files, limit):
        file = watched[chunk["name"]]
        chunks.append(chunk | {"ids": StoredArray(file, *ids), "mask": StoredArray(file, *mask)})
    return chunks


def open_chunks(files: list[Path], limit: int | None = None) -> list[Chunk] | None:
    """The first `limit` rows of the files, or None if any of them is not plain Arrow with both columns."""
    if any(path.suffix.lower() not in ARROW_SUFFIXES for path in files):
        return None
    if are_large(files):
        return _stored_chunks(files, limit) or None
    return [chunk for chunk, _ in _chunks_of(files, limit, lambda path: pa.OSFile(str(path)).read_buffer())] or None


def count_records(files: list[Path]) -> int:
    """Of any Arrow files, without reading their values."""
    return call_isolated(_count_records, files) if are_large(files) else _count_records(files, pa.OSFile)


def _count_records(files: list[Path], open_file: Callable[[str], pa.NativeFile] = pa.memory_map) -> int:
    count = 0
    for path in files:
        with reading(path):
            count += sum(map(len, arrow_batches(open_file(str(path)))))
    return count


def rows_of(chunk: Chunk) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The ids and the mask of each."""
    all_ids, all_flags = np.asarray(chunk["ids"]), np.asarray(chunk["mask"])
    for ids, mask in zip(*map(itertools.pairwise, (chunk["id_offsets"], chunk["mask_offsets"])), strict=True):
        yield all_ids[slice(*ids)], all_flags[slice(*mask)]


def chosen_rows(chunks: list[Chunk], is_chosen: NDArray[np.bool_]) -> list[Chunk]:
    """A chunk for each run of chosen rows, so that no token is copied."""
    runs: list[Chunk] = []
    for chunk in chunks:
        own, is_chosen = np.split(is_chosen, [len(chunk["id_offsets"]) - 1])
        edges = np.flatnonzero(np.diff(own, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            run = chunk.copy()
            run["first_row"] += start
            run["id_offsets"] = chunk["id_offsets"][start : end + 1]
            run["mask_offsets"] = chunk["mask_offsets"][start : end + 1]
            run["conversations"] = None if chunk["conversations"] is None else chunk["conversations"][start:end]
            runs.append(run)
    return runs


def row_count(chunks: list[Chunk]) -> int:
    return sum(len(chunk["id_offsets"]) - 1 for chunk in chunks)


def token_count(chunks: list[Chunk]) -> int:
    return sum(int(chunk["id_offsets"][-1] - chunk["id_offsets"][0]) for chunk in chunks)
