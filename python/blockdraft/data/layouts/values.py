"""Reads the values of a record, which come in many spellings."""

import re
from contextlib import suppress
from typing import Any

from blockdraft.data.files.json_text import parse_structure
from blockdraft.data.rows import BadRecord

Fields = dict[str, Any]


def is_empty(value: Any) -> bool:
    return value in (None, "", [])


def first(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if not is_empty(fields.get(name))), None)


def lower_keys(fields: Fields) -> Fields:
    """Tables that were joined may have a column in two spellings, of which each record fills one."""
    lowered = {name.strip().lower(): value for name, value in fields.items()}
    if len(lowered) < len(fields):
        lowered |= {name.strip().lower(): value for name, value in fields.items() if not is_empty(value)}
    return lowered


def names_of(fields: Fields) -> str:
    return ", ".join(map(repr, fields))[:200] or "nothing"


def structure(value: Any, what: str) -> Any:
    """Lists and objects often arrive as text: JSON, or as Python prints them."""
    return parse_structure(value, what) if isinstance(value, str) else value


def structure_or_text(value: Any) -> Any:
    """For a value that may also be prose, which can begin as JSON does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRecord):
            return parse_structure(value)
    return value


def objects(value: Any, what: str) -> list[Fields]:
    value = structure(value or [], what) or []
    listed = [structure(each, what) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in listed):
        raise BadRecord(f"{what} is not a list of objects")
    return listed


def text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise BadRecord(f"{what} is not text")
    return "" if value is None else str(value)


def number(value: Any, what: str) -> float:
    """A weight, or a switch as 0 or 1."""
    value = structure(value.lower(), what) if isinstance(value, str) else value
    if not isinstance(value, int | float):
        raise BadRecord(f"{what} is neither a number nor true or false")
    return value


def locate(fields: Fields, path: str) -> tuple[Fields, str] | None:
    """The object that holds what a column's name or a dotted path leads to, and its key there."""
    if path in fields:
        return fields, path
    *steps, last = re.split(r"\.|(?=\[)", path.replace("]", ""))
    holder = fields
    for step in steps:
        holder = _members(holder.get(step.removeprefix("[")))
    return (holder, last.removeprefix("[")) if last.removeprefix("[") in holder else None


def _members(value: Any) -> Fields:
    value = structure_or_text(value)
    if isinstance(value, list):
        return {str(index): value[index] for index in range(-len(value), len(value))}
    return lower_keys(value) if isinstance(value, dict) else {}
