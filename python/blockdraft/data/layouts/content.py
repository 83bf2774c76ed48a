"""A message's content, which is text or a list of typed parts."""

import json
from dataclasses import dataclass, field
from typing import Any

from blockdraft.data.layouts.values import Fields, first, names_of, objects, text
from blockdraft.data.rows import BadRecord, Message

_VALUE_KEYS = ("text", "value", "thinking", "content", "parts", "refusal")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file", "video_url", "document")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, which Anthropic puts in a user's message
    hides_reasoning: bool = False

    def add(self, part: Any) -> None:
        if isinstance(part, list):
            for each in part:
                self.add(each)
        elif isinstance(part, dict):
            self._add_typed(part)
        else:
            self.text += text(part, "a message's content")

    def _add_typed(self, part: Fields) -> None:
        kind = "thinking" if part.get("thought") is True else first(part, "type", "content_type") or "text"
        value = first(part, *_VALUE_KEYS)
        if kind in _TEXT_TYPES:
            if not part.keys() & {*_VALUE_KEYS, "type"} and part:
                raise BadRecord(f"its content is an object with no `text`, only {names_of(part)}; give it as text")
            self.add(value)
        elif kind in ("reasoning", "thinking"):
            self.reasoning += plain_text(value)
        elif kind == "redacted_thinking":
            self.hides_reasoning = True
        elif kind in ("tool_call", "tool_use"):
            self.calls += objects(value or part.get("tool_call") or part, "a tool call")
        elif kind == "tool_result":
            self.results.append(tool_result(value, part.get("tool_use_id")))
        else:
            raise BadRecord(f"it has content of type {kind!r}, and only text is supported")


def plain_text(value: Any) -> str:
    content = Content()
    content.add(value)
    if content != Content(content.text):
        raise BadRecord("it has reasoning or a tool's call or result where only text can stand")
    return content.text


def result_text(value: Any) -> str:
    """A tool may return any JSON."""
    parts = value if isinstance(value, list) else [value]
    if all(not isinstance(part, dict) or part.get("type") in (*_TEXT_TYPES, *_MEDIA_TYPES) for part in parts):
        return plain_text(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def tool_result(value: Any, call_id: Any) -> Message:
    identity = {"tool_call_id": text(call_id, "a tool call's id")} if call_id else {}
    return {"role": "tool", "content": result_text(value), **identity}
