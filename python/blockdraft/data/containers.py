"""Reads files as streams of records. The file's suffix names the container and the compression."""

import csv
import io
import json
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from blockdraft.data.rows import BadRecord
from blockdraft.errors import UserError

MAX_ROW_CHARACTERS = 8 << 20
MAX_NESTING = 64
COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
ARROW_SUFFIXES = (".arrow", ".feather", ".pkl")  # SpecForge calls its Arrow caches .pkl

# Each record comes with its place, such as "line 7". A BadRecord stands in for one that could not be read.
Records = Iterator[tuple[str, Any]]

TOO_LONG = f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def parse_json(text: str, what: str = "it") -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None
    except ValueError as error:
        reason = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"{what} is not valid JSON ({reason})") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (each for each in level if isinstance(each, list | dict))
            level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
        if any(isinstance(each, list | dict) for each in level):
            raise BadRecord(_TOO_DEEP)
    return value


def _parsed(text: str, parse: Callable[[str], Any]) -> Any:
    if len(text) > MAX_ROW_CHARACTERS:
        return BadRecord(TOO_LONG)
    if _NOT_TEXT.search(text):
        return BadRecord("it is not UTF-8 text; save the file as UTF-8")
    try:
        return parse(text)
    except BadRecord as error:
        return error


def _open_text(path: Path) -> TextIO:
    # Bytes that are not UTF-8 become surrogates, so that only their own record is skipped.
    return io.TextIOWrapper(pa.input_stream(str(path)), encoding="utf-8-sig", errors="surrogateescape")


def _lines(path: Path, parse: Callable[[str], Any]) -> Records:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            rest = line
            while len(rest) > MAX_ROW_CHARACTERS and not rest.endswith("\n"):
                rest = file.readline(MAX_ROW_CHARACTERS + 1)
            if text := line if len(line) > MAX_ROW_CHARACTERS else line.lstrip("\ufeff").strip():
                yield f"line {number}", _parsed(text, parse)


def _json_values(path: Path) -> Records:
    """The items of one array, or indented objects one after another, without holding the whole file."""
    decoder = json.JSONDecoder()
    with _open_text(path) as file:
        text, start, line, in_array = "", 0, 1, False
        while True:
            if len(text) - start <= MAX_ROW_CHARACTERS and (more := file.read(2 * MAX_ROW_CHARACTERS)):
                text, start = text[start:] + more, 0
            end = next(_BETWEEN_VALUES.finditer(text, start)).end()
            if end == start == len(text):
                break
            if end == start and text[start] == ("]" if in_array else "["):
                end, in_array = start + 1, not in_array
            if end == start:
                try:
                    end = decoder.raw_decode(text, start)[1]
                except RecursionError:
                    raise UserError(f"{path}, line {line}: {_TOO_DEEP}.") from None
                except json.JSONDecodeError as error:
                    line += text.count("\n", start, error.pos)
                    raise UserError(
                        f"{path}, line {line}: this is not valid JSON ({error.msg}), or {TOO_LONG}. Mend it there."
                    ) from None
                yield f"line {line}", _parsed(text[start:end], parse_json)
            line, start = line + text.count("\n", start, end), end
    if in_array:
        raise UserError(f"{path} ends inside its JSON array, so it was cut off. Copy or download it again.")


def _json(path: Path) -> Records:
    """People give .json and .jsonl to either form."""
    with _open_text(path) as file:
        opening = file.read(4096)
    whole = re.match(r"\s*(\[\s*[{\"\]]|\[\s*\n|\{\s*\n)", opening) and not re.match(r"\s*\[.*\]\s*\n\s*[\[{]", opening)
    return _json_values(path) if whole else _lines(path, parse_json)


def _plain_text(path: Path) -> Records:
    return _lines(path, str)


def _csv(path: Path, delimiters: str = ",;\t") -> Records:
    """Spreadsheets save CSV with semicolons in many countries. The header shows which delimiter it is."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path) as file:
        first = next(filter(str.strip, file), "")
    with _open_text(path) as file:
        reader = csv.reader(file, delimiter=max(delimiters, key=first.count), strict=True)
        header: list[str] = []
        while True:
            place = f"line {reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(f"{path}, {place}: this is not valid CSV ({error}). Mend its quotes.") from None
            if not (text := "".join(cells).strip()):
                continue
            if isinstance(problem := _parsed(text, str), BadRecord):
                yield place, problem
            elif not header:
                header = cells
            elif any(cells[len(header) :]):
                yield (
                    place,
                    BadRecord(f"it has {len(cells)} cells and the header {len(header)}; quote cells with commas"),
                )
            else:
                yield place, {name: cell.strip() for name, cell in zip(header, cells, strict=False)}


def _tsv(path: Path) -> Records:
    return _csv(path, "\t")


def _plain(value: Any, kind: pa.DataType) -> Any:
    """Undoes what a table does to JSON: absent fields become nulls, and values of mixed types become text."""
    if isinstance(value, str):
        return parse_json(value) if isinstance(kind, pa.JsonType) else value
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

    return _table(parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(256))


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
_TEXTS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _tsv, ".txt": _plain_text}
SUFFIXES = (*_TEXTS, *_TABLES)


def container_of(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read ({reason}). Is it damaged, cut off or misnamed?") from error


def records(path: Path) -> Records:
    read = _TEXTS.get(container_of(path)) or _TABLES.get(path.suffix.lower())
    if not read:
        raise UserError(
            f"The name of {path} does not tell its format. It must end in one of {', '.join(SUFFIXES)}; "
            f"the text formats may add {', '.join(COMPRESSIONS)}."
        )
    with reading(path):
        yield from read(path)
