"""Reads CSV and TSV files, as spreadsheets, pandas and scripts write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockdraft.console import warn
from blockdraft.data.files.json_text import parse_json
from blockdraft.data.files.text_files import MAX_ROW_CHARACTERS, NOT_UTF8, TOO_LONG, Records, is_text, numbered_lines
from blockdraft.data.rows import BadRecord
from blockdraft.errors import UserError

_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)  # for Excel
# Of token rows. Any other column may hold a prompt or a reply that only looks like a number or like True.
_SCALAR_COLUMNS = ("conversation", "cut_off")
_QUOTED = re.compile(r'"[^"]*"')


def _delimiter_of(header: str, usual: str) -> str:
    """Spreadsheets save CSV with semicolons in many countries, and a suffix may be wrong."""
    unquoted = _QUOTED.sub("", header)
    return usual if usual == "\t" and usual in unquoted else max(usual + ",;\t|", key=unquoted.count)


class _Rows:
    """The cells of each row, with the number of its first line."""

    def __init__(self, path: Path, usual: str) -> None:
        self._path, self._taken, self._has_warned = path, list[tuple[int, str]](), False
        lines = itertools.dropwhile(lambda each: not each[1].strip(), numbered_lines(path))
        opening = list(itertools.islice(lines, 2))
        named = _DELIMITER_LINE.fullmatch(opening[0][1]) if opening else None
        opening = opening[1:] if named else opening
        self._header = opening[0][1] if opening else ""
        self.delimiter = named[1] if named else _delimiter_of(self._header, usual)
        self._lines = itertools.chain(opening, lines)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        is_padded = f"{self.delimiter} " in self._header
        reader = csv.reader(self._take(), delimiter=self.delimiter, skipinitialspace=is_padded, strict=True)
        while True:
            self._taken.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if not self._took_plain_lines():
                    raise self._refusal(f"this is not valid CSV ({error}). Mend its quotes.") from None
            else:
                if not self._took_several_rows():
                    yield self._taken[0][0], cells
                    continue
            yield from ((number, line.removesuffix("\n").split("\t")) for number, line in self._taken)

    def _take(self) -> Iterator[str]:
        length = 0
        for number, line in self._lines:
            length = len(line) + (length if self._taken else 0)
            self._taken.append((number, line))
            if length > MAX_ROW_CHARACTERS:
                raise self._refusal(f"{TOO_LONG}. Remove it, or close its quotes.")
            yield line

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{self._path}, line {self._taken[0][0]}: {reason}")

    def _took_plain_lines(self) -> bool:
        """Many programs write TSV with no quoting, where a quote is only text and each line is a whole row."""
        lines = [line for _, line in self._taken if line.strip()]
        has_all_cells = all(line.count("\t") == self._header.count("\t") for line in lines)
        is_indented = any(line.startswith("\t") for line in lines[1:])
        return self.delimiter == "\t" and '"' not in self._header and has_all_cells and not is_indented

    def _took_several_rows(self) -> bool:
        """A quote that opens one row of a plain TSV file may be closed by chance in a later one."""
        if len(self._taken) == 1 or "\t" not in self._header or not self._took_plain_lines():
            return False
        if any('""' in line for _, line in self._taken):
            return False
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._path}: lines {self._taken[0][0]} to {self._taken[-1][0]} are read as a row each, though a "
                "pair of quotes spans them. If they are one row, save the data as CSV or JSON Lines."
            )
        return True


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    if not is_text("".join(cells)):
        raise UserError(f"{path}, line {line}: {NOT_UTF8}.")
    names = [cell.strip() for cell in cells]
    ordered = sorted(name.lower() for name in names if name)
    if repeated := next((name for name, following in itertools.pairwise(ordered) if name == following), None):
        warn(f"{path} has several columns called {repeated!r}, and only one of them is read.")
    return names


def _value(column: str, cell: str) -> Any:
    """Spaces around a cell are padding, unless it has several lines, as indented code has.

    Lists and objects stay text, since only a record's layout knows where to expect them.
    """
    text = cell.strip()
    if column in _SCALAR_COLUMNS and text.isalnum():
        with suppress(BadRecord):
            return parse_json(text.lower())
    return (cell if "\n" in cell else text) if text else None


def _names(cells: list[str]) -> list[str]:
    return sorted(filter(None, (cell.strip().lower() for cell in cells)))


def csv_records(path: Path, usual_delimiter: str = ",") -> Records:
    """Files that were joined repeat their header, and may order its columns differently."""
    header: list[str] = []
    names: list[str] = []
    header_line, has_warned = 0, False
    rows = _Rows(path, usual_delimiter)
    for line, cells in rows:
        text, place = "".join(cells), f"line {line}"
        if not text.strip() or rows.delimiter.join(cells) == f"sep={rows.delimiter}":
            continue
        if not header or _names(cells) == names:
            header, names, header_line = _header(path, line, cells), _names(cells), line
        elif not is_text(text):
            yield place, BadRecord(NOT_UTF8)
        elif any(map(str.strip, cells[len(header) :])):
            reason = (
                f"it has {len(cells)} cells and the header on line {header_line} has {len(header)}; "
                f"quote cells that hold {rows.delimiter!r}, and remove any title above the header"
            )
            yield place, BadRecord(reason)
        else:
            if not has_warned and header[0] and 2 * len(names) <= len(_names(cells)):
                has_warned = True
                warn(f"{path}: line {header_line} names few of the columns. If it is a title, remove it.")
            yield place, {name: _value(name, cell) for name, cell in zip(header, cells, strict=False)}


def tsv_records(path: Path) -> Records:
    return csv_records(path, "\t")
