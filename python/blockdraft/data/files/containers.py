"""Reads files as streams of records. The file's suffix names the container and the compression."""

import lzma
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from blockdraft.data.files.csv_files import csv_records, tsv_records
from blockdraft.data.files.json_files import json_records
from blockdraft.data.files.json_text import parse_json
from blockdraft.data.files.text_files import COMPRESSIONS, Records, line_records
from blockdraft.data.rows import BadRecord
from blockdraft.errors import UserError

ARROW_SUFFIXES = (".arrow", ".feather", ".pkl")  # SpecForge calls its Arrow caches .pkl


def _plain(value: Any, kind: pa.DataType) -> Any:
    """Undoes what a table does to JSON: absent fields become nulls, and values of mixed types become text."""
    if isinstance(value, str):
        return parse_json(value) if isinstance(kind, pa.JsonType) else value
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {each.name: _plain(value[each.name], each.type) for each in kind if value[each.name] is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {str(name): _plain(each, kind.item_type) for name, each in value}
    if isinstance(value, list) and value and not isinstance(value[0], int) and hasattr(kind, "value_type"):
        return [_plain(each, kind.value_type) for each in value]
    return value


def _table(batches: Iterator[pa.RecordBatch]) -> Records:
    rows = (row for batch in batches for row in batch.to_struct_array())
    for number, row in enumerate(rows, 1):
        try:
            record = dict.fromkeys(row) | _plain(row.as_py(), row.type)
        except (BadRecord, ValueError, OverflowError) as reason:
            record = BadRecord(str(reason))
        yield f"row {number}", record


def _parquet(path: Path) -> Records:
    from pyarrow import parquet

    with path.open("rb") as file:
        yield from _table(parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256))


def arrow_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    """`datasets` writes Arrow's stream format and pandas its file format, both as .arrow."""
    try:
        reader = pa.ipc.open_file(file)
    except pa.ArrowInvalid:
        file.seek(0)
        if file.read(1) == pickle.PROTO:
            raise pa.ArrowInvalid("it is a pickle, and blockdraft never loads one") from None
        file.seek(0)
        yield from pa.ipc.open_stream(file)
    else:
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _arrow(path: Path) -> Records:
    return _table(arrow_batches(pa.OSFile(str(path))))


_TABLES = {".parquet": _parquet} | dict.fromkeys(ARROW_SUFFIXES, _arrow)
_TEXTS: dict[str, Callable[[Path], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_records),
    ".csv": csv_records,
    ".tsv": tsv_records,
    ".txt": line_records,
}
SUFFIXES = (*_TEXTS, *_TABLES)


def container_of(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise UserError(f"Arrow cannot open {path}, because its name is not UTF-8. Rename it.") from None
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read ({reason}). Is it damaged, cut off or misnamed?") from error


def reader_of(path: Path) -> Callable[[Path], Records] | None:
    return _TEXTS.get(container_of(path)) or _TABLES.get(path.suffix.lower())


def records(path: Path) -> Records:
    if not (read := reader_of(path)):
        raise UserError(
            f"The name of {path} does not tell its format. It must end in one of {', '.join(SUFFIXES)}; "
            f"the text formats may add {', '.join(COMPRESSIONS)}."
        )
    with reading(path):
        yield from read(path)
