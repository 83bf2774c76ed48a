"""Gives a cell of a CSV file, where everything is text, the value that it would have in JSON Lines."""

from contextlib import suppress
from typing import Any

from blockdraft.data.json_text import parse_structure
from blockdraft.data.rows import BadRecord

# Any other column may hold a prompt or a reply that only looks like a value, such as ["a", "b"] or True.
_STRUCTURE_COLUMNS = {"messages", "conversations", "conversation", "turns", "history", "tools", "functions", "labels"}
_STRUCTURE_ENDINGS = ("_ids", "_mask", "_masks")
_SCALAR_COLUMNS = {"conversation", "cut_off"}


def is_message(value: Any) -> bool:
    keys = {name.lower() for name in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "parts", "tool_calls"})


def _holds_messages(value: Any) -> bool:
    """A chat, one message, or a logged request or response."""
    if isinstance(value, list):
        return any(map(is_message, value))
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    said = [each.get("message") for each in choices if isinstance(each, dict)] if isinstance(choices, list) else []
    return any(map(_holds_messages, (value.get("messages"), value.get("body"), [value, *said])))


def cell_value(column: str, cell: str) -> Any:
    """Spaces around a cell are padding, unless it has several lines, as indented code has."""
    name, text = column.lower(), cell.strip()
    if not text:
        return None
    with suppress(BadRecord):
        if text.startswith(("[", "{")):
            value = parse_structure(text)
            if name in _STRUCTURE_COLUMNS or name.endswith(_STRUCTURE_ENDINGS) or _holds_messages(value):
                return value
        elif name in _SCALAR_COLUMNS:
            return parse_structure(text.lower())
    return cell if "\n" in cell else text
