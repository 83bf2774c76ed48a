"""Opens text files, compressed or not, and reads their lines within the limits of a record."""

import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from blockdraft.data.rows import BadRecord
from blockdraft.errors import UserError

MAX_ROW_CHARACTERS = 8 << 20
# Finding the end of a record that is skipped takes time too, and a small compressed file may hold an endless one.
MAX_SKIPPED_CHARACTERS = 8 * MAX_ROW_CHARACTERS

TOO_LONG = f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
NOT_UTF8 = "it is not UTF-8 text, or holds a NUL; save the file as UTF-8"

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
COMPRESSIONS = (*_CODECS, ".xz")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Each record comes with its place, such as "line 7". A BadRecord stands in for one that could not be read.
Records = Iterator[tuple[str, Any]]


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become surrogates, so that only their own record is skipped."""
    suffix = path.suffix.lower()
    file = lzma.open(path) if suffix == ".xz" else pa.input_stream(path.open("rb"), _CODECS.get(suffix))  # noqa: SIM115
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def is_text(text: str) -> bool:
    return not _NOT_TEXT.search(text)


def endless_record(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: {TOO_LONG}. Remove it, or save the file with one record on each line.")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Of a line that is too long, only enough is kept to show that. Joined files have byte order marks within."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            rest, length = line, len(line)
            while len(rest) > MAX_ROW_CHARACTERS and not rest.endswith("\n"):
                if length > MAX_SKIPPED_CHARACTERS:
                    raise endless_record(path, number)
                rest = file.readline(MAX_ROW_CHARACTERS + 1)
                length += len(rest)
            yield number, line if len(line) > MAX_ROW_CHARACTERS else line.lstrip("\ufeff")


def line_records(path: Path, parse: Callable[[str], Any] = str) -> Records:
    """One for each line that is not blank."""
    for number, line in numbered_lines(path):
        try:
            if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                raise BadRecord(TOO_LONG)
            if not is_text(line):
                raise BadRecord(NOT_UTF8)
            if text := line.strip():
                yield f"line {number}", parse(text)
        except BadRecord as reason:
            yield f"line {number}", reason
