"""Joins a response that was logged as a stream into the one that the server would have sent whole."""

import re
from contextlib import suppress
from typing import Any

from blockdraft.data.files.json_text import parse_json
from blockdraft.data.layouts.values import Fields, structure_or_text
from blockdraft.data.rows import BadRecord

# Server-sent events may open with a comment, an id or a time to retry.
_EVENT_TEXT = re.compile(r"\s*+(?:(?:event|id|retry|):.*+\s++)*+data: ?\{")
_LINE_END = re.compile(r"\r\n?|\n")
_CHUNK_OBJECTS = ("chat.completion.chunk", "text_completion")
# Where vLLM and SGLang say what ended a choice: a token's id, or one of the client's stop strings.
MATCHED_STOP = ("stop_reason", "matched_stop")
# Each chunk has a further piece of these. Any other key, such as a role or an id, may be repeated whole.
_GROWING = ("content", "reasoning_content", "reasoning", "refusal", "arguments", "text", "thinking", "partial_json")


def is_stream(value: Any) -> bool:
    """Server-sent events as text, a chunk on each line, or a list of chunks: objects, JSON text or lines."""
    if isinstance(value, str) and (_EVENT_TEXT.match(value) or _has_a_chunk_on_each_line(value)):
        return True
    chunks = structure_or_text(value)
    if not isinstance(chunks, list):
        return False
    return any(
        bool(_EVENT_TEXT.match(each)) if isinstance(each, str) and not each.startswith("{") else _is_chunk(each)
        for each in chunks[:3]
    )


def joined_stream(value: Any) -> Fields | None:
    """None for anything else, and for a stream that is damaged or of an unknown API."""
    if not is_stream(value):
        return None
    with suppress(BadRecord, AttributeError, LookupError, TypeError, ValueError):  # a chunk may have any shape
        chunks = _chunks(structure_or_text(value))
        if errors := [each for each in chunks if each.get("error") or each.get("type") == "error"]:
            return {"error": errors[0]}
        if any(str(each.get("type")).startswith("response.") for each in chunks):
            return _of_responses_api(chunks)
        if any(each.get("type") == "message_start" for each in chunks):
            return _of_anthropic(chunks)
        return _of_choices(chunks)
    return None


def _has_a_chunk_on_each_line(text: str) -> bool:
    first, _, rest = text.partition("\n") if text.startswith("{") else ("", "", "")
    return bool(rest.strip()) and _is_chunk(first)


def _is_chunk(value: Any) -> bool:
    if not isinstance(chunk := structure_or_text(value), dict):
        return False
    if chunk.get("object") in _CHUNK_OBJECTS or chunk.get("type") in ("message_start", "response.created"):
        return True
    choices = chunk.get("choices")
    return isinstance(choices, list) and any(isinstance(each, dict) and "delta" in each for each in choices)


def _chunks(stream: str | list[Any]) -> list[Fields]:
    """A list of text holds whole lines, or else the pieces in which the text came from the network."""
    if isinstance(stream, list) and any(isinstance(each, str) and "\n\n" in each.replace("\r", "") for each in stream):
        stream = "".join(stream)
    lines = _LINE_END.split(stream) if isinstance(stream, str) else stream
    entries = [each.strip().removeprefix("data:").lstrip() if isinstance(each, str) else each for each in lines]
    *earlier, last = (each for each in entries if not isinstance(each, str) or each.startswith("{"))
    chunks = [parse_json(each) if isinstance(each, str) else each for each in earlier]
    with suppress(BadRecord):  # the connection or the log may end within the last one
        chunks.append(parse_json(last) if isinstance(last, str) else last)
    return chunks


def _add(whole: Fields, delta: Fields) -> None:
    for name, value in delta.items():
        if isinstance(value, dict):
            _add(whole.setdefault(name, {}), value)
        elif name in _GROWING and value is not None:
            whole[name] = whole[name] + value if whole.get(name) else value
        elif value:
            whole[name] = value


def _in_order(by_index: dict[int, Fields]) -> list[Fields]:
    return [by_index[index] for index in sorted(by_index)]


def _of_choices(chunks: list[Fields]) -> Fields | None:
    """Chat completions, and completions. A choice with no reason for its end was cut off."""
    if len({chunk.get("id") for chunk in chunks if any(map(_ends_first_choice, chunk.get("choices") or []))}) > 1:
        return None  # several responses, as when a request was retried
    parts: dict[int, list[Fields]] = {}
    for part in (part for chunk in chunks for part in chunk.get("choices") or []):
        parts.setdefault(part.get("index") or 0, []).append(part)
    return {"choices": [_choice(parts[index]) for index in sorted(parts)]} if parts else None


def _ends_first_choice(part: Fields) -> bool:
    return not part.get("index") and bool(part.get("finish_reason"))


def _choice(parts: list[Fields]) -> Fields:
    choice = {"finish_reason": next(filter(None, (part.get("finish_reason") for part in parts)), "abort")}
    choice |= {key: part[key] for part in parts for key in MATCHED_STOP if part.get(key)}
    if not any("delta" in part for part in parts):
        return choice | {"text": "".join(part.get("text") or "" for part in parts)}
    message: Fields = {"content": ""}
    calls: dict[int, Fields] = {}
    for delta in (dict(part.get("delta") or {}) for part in parts):
        for call in delta.pop("tool_calls", None) or []:
            # Some servers give no index, and then a call begins with its name.
            latest = len(calls) - (not (call.get("function") or {}).get("name"))
            _add(calls.setdefault(latest if call.get("index") is None else call["index"], {}), call)
        _add(message, delta)
    return choice | {"message": message | {"tool_calls": _in_order(calls)}}


def _of_anthropic(events: list[Fields]) -> Fields:
    blocks: dict[int, Fields] = {}
    stop_reason = "max_tokens"  # unless the stream gets as far as to give one
    for event in events:
        match event.get("type"):
            case "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta":
                _add(blocks[event["index"]], event["delta"] | {"type": None})
            case "message_delta":
                stop_reason = event["delta"].get("stop_reason") or stop_reason
    for block in blocks.values():
        if arguments := block.pop("partial_json", None):
            block["input"] = arguments
    return {"content": _in_order(blocks), "stop_reason": stop_reason}


def _of_responses_api(events: list[Fields]) -> Fields:
    """Its last event repeats the whole response. Without that one, the request counts as failed."""
    ends = ("response.completed", "response.incomplete", "response.failed")
    return next((dict(each["response"]) for each in events if each.get("type") in ends), {"status": "failed"})
