"""Hands Arrow files of token rows to the engine. Large ones are neither read nor copied."""

import ctypes
import itertools
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from blockdraft.data.containers import ARROW_SUFFIXES, arrow_batches, reading

# Files of up to this size in all are read into memory, where no later change to them can reach a run.
COPIED_BYTES = 256 << 20


class Chunk(TypedDict):
    """One record batch, as views of the file's bytes. Row i has `ids[id_offsets[i]:id_offsets[i + 1]]`."""

    name: str
    first_row: int
    ids: NDArray[Any]
    id_offsets: NDArray[Any]
    mask: NDArray[Any]
    mask_offsets: NDArray[Any]
    conversations: NDArray[Any] | None


def _mapped(path: Path) -> pa.Buffer:
    """Rows are read in random order, so the kernel's read-ahead would multiply what comes from the disk."""
    file = pa.memory_map(str(path)).read_buffer()
    ctypes.CDLL(None).madvise(ctypes.c_void_p(file.address), ctypes.c_size_t(file.size), mmap.MADV_RANDOM)
    return file


def are_mapped(files: list[Path]) -> bool:
    return sum(path.stat().st_size for path in files) > COPIED_BYTES


def prefetch(view: NDArray[Any]) -> None:
    """Has the kernel read a part of a mapped file at once, and not a page at a time."""
    start = view.ctypes.data - view.ctypes.data % mmap.PAGESIZE
    size = view.ctypes.data + view.nbytes - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_WILLNEED)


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


def map_chunks(files: list[Path], limit: int | None = None) -> list[Chunk] | None:
    """The first `limit` rows of the files, or None if any of them is not plain Arrow with both columns."""
    chunks: list[Chunk] = []
    is_large = are_mapped(files)
    for path in files:
        if path.suffix.lower() not in ARROW_SUFFIXES:
            return None
        with reading(path):
            file, first_row = _mapped(path) if is_large else pa.OSFile(str(path)).read_buffer(), 0
            for batch in filter(len, arrow_batches(pa.BufferReader(file))):
                batch.validate()
                ids, mask = _views(batch, "input_ids", file), _views(batch, "loss_mask", file)
                if not ids or not mask:
                    return None
                rows, conversations = min(len(batch), limit or len(batch)), _conversations(batch)
                chunks.append(
                    Chunk(
                        name=str(path),
                        first_row=first_row,
                        ids=ids[0],
                        id_offsets=ids[1][: rows + 1],
                        mask=mask[0],
                        mask_offsets=mask[1][: rows + 1],
                        conversations=None if conversations is None else conversations[:rows],
                    )
                )
                first_row += rows
                if limit and not (limit := limit - rows):
                    return chunks
    return chunks or None


def rows_of(chunk: Chunk) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The ids and the mask of each."""
    prefetch(chunk["ids"])
    prefetch(chunk["mask"])
    for ids, mask in zip(*map(itertools.pairwise, (chunk["id_offsets"], chunk["mask_offsets"])), strict=True):
        yield chunk["ids"][slice(*ids)], chunk["mask"][slice(*mask)]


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
