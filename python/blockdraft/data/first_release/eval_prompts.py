"""The prompts that the first release made of --eval-data. Its runs stored only their hash, and resume with no others.

It took one prompt from each record, and knew fewer layouts. So a record is cut down to what it read, or refused as it
was then, before today's readers see it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from blockdraft.data.layouts.chats import CHAT_COLUMNS, REPLY_COLUMNS, ChatReader
from blockdraft.data.layouts.messages import ROLE_NAMES, MessageReader
from blockdraft.data.layouts.token_rows import token_rows
from blockdraft.data.layouts.values import Fields, first, is_empty, lower_keys, objects, structure, text
from blockdraft.data.rows import BadRecord, Chat
from blockdraft.data.sources import find_sources
from blockdraft.data.templates.clock import Clock
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Writes, dialogue
from blockdraft.settings import DataSettings

_PROMPT_COLUMNS = ("instruction", "prompt", "question", "turns", "problem", "query", "text")
_MESSAGE_KEYS = (
    *("role", "from", "content", "value", "text", "parts", "name", "tool_call_id"),
    *("reasoning_content", "reasoning", "thinking", "tool_calls", "function_call"),
)
_PART_TYPES = ("text", "input_text", "output_text", "reasoning", "thinking", "tool_call")
_UNKNOWN = "the first release did not know its layout"


class _ConfiguredTokenizer(Tokenizer):
    """Of the class in its config, even if that misreads tokenizer.json."""

    def _load(self) -> Any:
        return self._load_as_configured()


def first_release_prompts(target: Path, data: DataSettings, limit: int, clock: Clock) -> list[list[int]]:
    tokenizer, prompts = _ConfiguredTokenizer(target, data, clock), []
    for source in find_sources(data):
        for place, record in source.records(limit):
            with suppress(BadRecord):  # it was reported when the run began
                if tokens := _prompt(record, place, data, tokenizer):
                    prompts.append(tokens)
    return prompts


def _prompt(record: Any, place: str, data: DataSettings, tokenizer: Tokenizer) -> list[int]:
    """For a chat's first reply, unless it awaits its last."""
    if not isinstance(record, str | list | dict):
        return []
    fields = lower_keys(record) if isinstance(record, dict) else {"prompt": record}
    named = (data.column or "").strip().lower()
    if fields.get("input_ids") is not None and is_empty(fields.get(named)):
        [item] = token_rows({name: fields.get(name) for name in ("input_ids", "loss_mask", "labels")})
        return [] if isinstance(item, BadRecord) else next(dialogue(item, place, tokenizer, data.max_length, "all"), [])
    chat = _chat(fields, named, ROLE_NAMES | data.role_map)
    writes: Writes = "missing" if chat.messages[2:][-1:] == [None] else "all"
    return next(dialogue(chat, place, tokenizer, data.max_length, writes), [])


def _chat(fields: Fields, named: str, roles: dict[str, str]) -> Chat:
    columns = (named, *CHAT_COLUMNS, *_PROMPT_COLUMNS)
    name = next((each for each in columns if each and not is_empty(fields.get(each))), "")
    if not name or (named and not fields.keys() & {named, *CHAT_COLUMNS}):
        raise BadRecord(_UNKNOWN)
    value = fields[name]
    if isinstance(value, str) and (name in (*CHAT_COLUMNS, "turns") or value.startswith('[{"')):
        value = structure(value, name)
    if name in CHAT_COLUMNS or (isinstance(value, list) and any(isinstance(each, dict) for each in value)):
        value = _messages(value, roles)
    kept = {each: fields.get(each) for each in ("tools", "functions")}
    kept["system"] = text(first(fields, "system", "system_prompt"), "system")
    if isinstance(fields.get("history"), list):
        kept["history"] = fields["history"]
    if name == "instruction" and not isinstance(value, list):
        kept["input"] = text(first(fields, "input", "context"), "input")
    messages = MessageReader(roles)
    reader = ChatReader(kept | {name: value}, messages)
    opening = reader.opening(name, ("input",))
    is_turns = isinstance(value, list) and not any(isinstance(each, dict) for each in value)
    reply = None if name in CHAT_COLUMNS or is_turns else first(fields, *REPLY_COLUMNS)
    if isinstance(reply, list):
        opening += messages.listed(_messages(reply, roles), "reply")
    elif reply is not None:
        opening.append({"role": "assistant", "content": text(reply, "reply")})
    chat = reader.chat(opening)
    if opening[-1] and opening[-1]["role"] == "system" and chat.messages[-1] is None:
        chat.messages.pop()  # a chat that ended so awaited no reply
    return chat


def _messages(value: Any, roles: dict[str, str]) -> list[Fields]:
    messages = []
    for fields in map(lower_keys, objects(value, "messages")):
        role = roles.get(text(first(fields, "role", "from"), "role").strip().lower())
        message = {name: fields[name] for name in _MESSAGE_KEYS if name in fields}
        if not role or (len(message) == 1 and len(fields) > 1):
            raise BadRecord(_UNKNOWN)
        content = first(fields, "content", "value", "text", "parts")
        if role not in ("tool", "function_call") and isinstance(content, list | dict):
            parts = content if isinstance(content, list) else [content]
            message = {name: each for name, each in message.items() if each is not content}
            message["content"] = [_part(each) for each in parts]
        messages.append(message)
    return messages


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return text(part, "content")
    kind, value = part.get("type", "text"), first(part, "text", "value", "thinking", "content")
    if kind not in _PART_TYPES:
        raise BadRecord(_UNKNOWN)
    return {"type": kind, "text": value if kind == "tool_call" else text(value, "content")}
