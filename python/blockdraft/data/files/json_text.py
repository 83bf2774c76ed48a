"""Parses the lists and objects that a line or a cell holds as text."""

import ast
import json
import re
from typing import Any

from blockdraft.data.rows import BadRecord

MAX_NESTING = 64
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"

# pandas has NaN for a missing value, and Python writes that into JSON.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)

_ESCAPE = r"""\\[\\'"nrtxuU]"""
_REPR_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<string>'(?:[^'\\\n]++|{_ESCAPE})*+'|"(?:[^"\\\n]++|{_ESCAPE})*+")
        |(?P<array>array\(|(?:,\s*dtype=[\w<']+)?\))
        |(?P<word>[\w.+-]+)
        |(?P<mark>[][{{}}:,])
    )""",
    re.VERBOSE,
)
_JSON_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}


def parse_json(text: str, what: str = "it") -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError as error:
        reason = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"{what} is not valid JSON ({reason})") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (each for each in level if isinstance(each, list | dict))
            level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
        if any(isinstance(each, list | dict) for each in level):
            raise BadRecord(TOO_DEEP)
    return value


def _repr_as_json(text: str) -> str:
    """Python's own parser will not do: NumPy prints no commas, so ['a' 'b'] would become one string."""
    parts, position, after_value = [], 0, False
    while position < len(text):
        if not (match := _REPR_TOKEN.match(text, position)):
            raise SyntaxError(text[position])
        position, token = match.end(), match[0].strip()
        if match["array"]:
            continue
        if after_value and token not in ",:]}":
            parts.append(",")
        parts.append(json.dumps(ast.literal_eval(token)) if match["string"] else _JSON_WORDS.get(token, token))
        after_value = token not in ",:[{"
    return "".join(parts)


def parse_structure(text: str, what: str = "it") -> Any:
    """JSON, or a list or dictionary as Python and NumPy print it, which is how pandas saves one in a cell."""
    try:
        return parse_json(text, what)
    except BadRecord as reason:
        if not text.lstrip().startswith(("[", "{'")):
            raise
        try:
            return parse_json(_repr_as_json(text.strip()))
        except (BadRecord, SyntaxError, ValueError):
            raise reason from None
