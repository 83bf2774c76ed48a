"""Reads JSON Lines, JSON arrays, and tables that were saved as one JSON object."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from blockdraft.data.files.json_text import MAX_NESTING, TOO_DEEP, parse_json
from blockdraft.data.files.text_files import (
    MAX_ROW_CHARACTERS,
    MAX_SKIPPED_CHARACTERS,
    NOT_UTF8,
    TOO_LONG,
    Records,
    endless_record,
    line_records,
    open_text,
)
from blockdraft.data.rows import BadRecord, is_message
from blockdraft.errors import UserError

BLOCK_CHARACTERS = 1 << 16

_SPANS_LINES = re.compile(r'\s*(\[\s*[\[{"\]]|\[\s*\n|\{\s*\n|\{\s*"\w+":\s*\[\s*\n)')
_LIST_ON_EACH_LINE = re.compile(r'\s*(\[.*\]\s*\n\s*[\[{]|\[\{"(role|from)": ?"(system|user|human)")')

_STRING = r'"(?:[^"\\]++|\\.)*+"'
# Its groups are not possessive, since Python 3.11.2 matches those wrongly here.
_BEFORE_LAST_COMMA = re.compile(rf'(?:,?(?:{_STRING}|[^",]++)*(?=,))*', re.DOTALL)
_SPARE_COMMA = r",(?=\s*(?:[\]}]|,\s*\{|\Z))"
# Strings on one line are left alone, because "a ""b""" may be one string with its quotes doubled.
_LACKS_COMMA = r'(?<=")(?=[ \t\r]*\n\s*")|(?<=[\]}])(?=\s*[\[{])'
_NOT_STRICT = re.compile(
    rf"({_LACKS_COMMA})|({_STRING}?)|(NaN|-?Infinity)|{_SPARE_COMMA}|(-?\d{{1000,}})|[\d.]+", re.DOTALL
)
_MAY_BE_NOT_STRICT = re.compile(
    rf'NaN|Infinity|{_SPARE_COMMA}|"[ \t\r]*\n\s*"|[\]}}]\s*[\[{{]\s*["\[\]{{}}]'
    r"|\\u[dD]|[\ud800-\udfff]|(?<!\d)\d{1000}"
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNREADABLE = "\ufffe\uffff"  # Unicode reserves these for a program's own use

# The keys of an object that only wraps the records: one of the first, beside any of the second.
_RECORD_LISTS = ("data", "rows", "records", "instances", "examples", "items", "train")
_ABOUT_RECORDS = {"columns", "index", "schema", "type", "version", "name", "description", "info", "meta", "metadata"}


def _strict_token(match: re.Match[str]) -> str:
    gap, string, constant, huge_number = match.groups()
    if gap is not None:
        return ","
    if string and ("\\u" in string or _SURROGATE.search(string)):
        with suppress(BadRecord):  # for ijson to report
            return f'"{_UNREADABLE}"' if _SURROGATE.search(parse_json(string)) else string
    if huge_number:
        return f'"{huge_number}"'
    return "null" if constant else "" if match[0] == "," else match[0]


def _strict_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """The text in pieces, each with its line, and without what would make ijson give up the whole file.

    That is NaN, a comma too many or too few, a huge number, and a string that is not Unicode.
    """
    with open_text(path) as file:
        text, line, more = "", 1, True
        while more:
            more = bool(block := file.read(max(BLOCK_CHARACTERS, len(text))))
            text += block
            end = next(_BEFORE_LAST_COMMA.finditer(text)).end() if more else len(text)
            whole, text = text[:end], text[end:]
            if _MAY_BE_NOT_STRICT.search(whole):
                whole = _NOT_STRICT.sub(_strict_token, whole)
            pieces = whole.split("\n")
            yield from enumerate([*(f"{piece}\n" for piece in pieces[:-1]), pieces[-1]], line)
            line += len(pieces) - 1
            if len(text) >= MAX_SKIPPED_CHARACTERS // 2:
                raise endless_record(path, line)


def _events(path: Path) -> Iterator[tuple[int, int, str, Any]]:
    """ijson's events, each after its line and the number of characters that have been read.

    The text is parsed within a further array, since its outermost values get commas between them like any others.
    """
    events, read = ijson.sendable_list(), 0
    parser = ijson.basic_parse_coro(events)
    parser.send(b"[")
    events.clear()
    for line, piece in _strict_pieces(path):
        try:
            if piece:
                parser.send(piece.encode(errors="surrogateescape"))
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            reason = re.split(r"\.?(?:\n|\\n)", str(error))[0].rpartition("error: ")[2]
            raise UserError(f"{path}, line {line}: this is not valid JSON ({reason}). Mend it there.") from None
        read += len(piece)
        yield from ((line, read, event, value) for event, value in events)
        events.clear()
    try:
        parser.send(b"]")
        parser.close()
    except ijson.JSONError:
        raise UserError(f"{path} ends inside its JSON, so it was cut off. Copy or download it again.") from None
    yield from ((line, read, event, value) for event, value in events[:-1])


def _value(path: Path, events: Iterator[tuple[int, int, str, Any]]) -> Any:
    """Takes the events of one value."""
    builder, problem, depth = ijson.ObjectBuilder(), "", 0
    first_line, start, *_ = first = next(events)
    for _, read, event, value in itertools.chain([first], events):
        depth += event.startswith("start_") - event.startswith("end_")
        if read - start > MAX_SKIPPED_CHARACTERS:
            raise endless_record(path, first_line)
        if read - start > MAX_ROW_CHARACTERS or (isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS):
            problem = TOO_LONG
        elif depth > MAX_NESTING:
            problem = TOO_DEEP
        elif value == _UNREADABLE:
            problem = NOT_UTF8
        elif not problem:
            builder.event(event, float(value) if isinstance(value, Decimal) else value)
        if not depth:
            break
    return BadRecord(problem) if problem else builder.value


def _streamed_records(path: Path) -> Records:
    """The items of an array, or indented objects one after another, without holding the whole file."""
    events, in_array, count, last_line = _events(path), False, 0, 0
    for first in events:
        line, _, event, _ = first
        if event == ("end_array" if in_array else "start_array"):
            in_array = not in_array
            continue
        if event == "end_array":
            raise UserError(f"{path}, line {line}: this is not valid JSON (a ] too many). Mend it there.")
        count += 1
        place = f"line {line} (item {count})" if line == last_line else f"line {line}"
        yield place, _value(path, itertools.chain([first], events))
        last_line = line


def _is_column(name: str, values: Any) -> bool:
    """As opposed to the one value of a record, such as a chat."""
    if not isinstance(values, list) or not values or is_message(values[0]):
        return False
    return isinstance(values[0], list) or not (name.lower() in ("turns", "segments") or name.lower().endswith("_ids"))


def _table_in(value: dict[str, Any], *, may_hold_lists: bool) -> list[Any] | None:
    """The records, if the object is a whole table in one of the forms that pandas and `datasets` write."""
    names = value.keys() - _ABOUT_RECORDS
    if len(names) == 1 and (name := min(names)) in _RECORD_LISTS and isinstance(rows := value[name], list):
        header = value.get("columns")
        if isinstance(header, list) and all(isinstance(row, list) and len(row) == len(header) for row in rows):
            return [dict(zip(map(str, header), row, strict=True)) for row in rows]
        return rows if rows and isinstance(rows[0], dict) and not is_message(rows[0]) else None
    columns = list(value.values())
    if all(isinstance(each, dict) for each in columns):
        if all(map(str.isdigit, value)):
            return columns
        if all(each and each.keys() == columns[0].keys() and all(map(str.isdigit, each)) for each in columns):
            return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    if may_hold_lists and all(itertools.starmap(_is_column, value.items())) and len(set(map(len, columns))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def json_records(path: Path) -> Records:
    """People give .json and .jsonl to every form, so the opening of the file decides."""
    with open_text(path) as file:
        opening = file.read(4096)
    is_streamed = _SPANS_LINES.match(opening) and not _LIST_ON_EACH_LINE.match(opening)
    records = _streamed_records(path) if is_streamed else line_records(path, parse_json)
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and opening.lstrip().startswith("{"):
        [(place, value)] = first
        # In JSON Lines, a line of lists is one record however few lines there are.
        is_document = ".json" in map(str.lower, path.suffixes)
        if isinstance(value, dict) and value and (rows := _table_in(value, may_hold_lists=is_document)):
            first = [(f"item {number}", row) for number, row in enumerate(rows, 1)]
        elif isinstance(value, BadRecord) and str(value) == TOO_LONG:
            first = [(place, BadRecord(f"{TOO_LONG}; if it is a whole table, save that with one record on each line"))]
    yield from itertools.chain(first, records)
