"""Turns a record of any known layout into a chat or a token row."""

import json
from typing import Any

from blockdraft.data.containers import MAX_ROW_CHARACTERS, TOO_LONG, parse_json
from blockdraft.data.keys import number_of
from blockdraft.data.rows import BadRecord, Chat, Message, Row
from blockdraft.settings.data import ROLES, DataSettings

MAX_MESSAGES = 1000

# In order of precedence. `answer` is no reply column: it usually holds a person's solution or a bare label.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "turns", "problem", "query", "text")
REPLY_COLUMNS = ("output", "response", "completion")

_CONTENT_KEYS = ("content", "value", "text", "parts")
_ROLES = {role: role for role in ROLES} | {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "tool_call": "function_call",
}


def _first(fields: Message, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _lower_keys(fields: Message) -> Message:
    return {name.strip().lower(): value for name, value in fields.items()}


def _structure(value: Any, what: str) -> Any:
    """Lists and objects often arrive as JSON text."""
    return parse_json(value, what) if isinstance(value, str) else value


def _objects(value: Any, what: str) -> list[Message]:
    value = _structure(value or [], what) or []
    objects = [_structure(each, what) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in objects):
        raise BadRecord(f"{what} is not a list of objects")
    return objects


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise BadRecord(f"{what} is not text")
    return "" if value is None else str(value)


def _function(value: Message, what: str) -> Message:
    function = _structure(value.get("function") or value, what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"{what} has no name")
    return function


def _tool(tool: Message) -> Message:
    function = dict(_function(tool, "a tool"))
    if function.get("type") == "function":
        del function["type"]
    if "parameters" in function:
        function["parameters"] = _structure(function["parameters"] or {}, "a tool's `parameters`")
    return {"type": "function", "function": function}


def _tool_call(call: Message) -> Message:
    function = _function(call, "a tool call")
    arguments = _structure(_first(function, "arguments", "parameters") or {}, "a tool call's `arguments`")
    if not isinstance(arguments, dict):
        raise BadRecord("a tool call's `arguments` is not an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(fields: Message, roles: dict[str, str]) -> Message:
    name = _text(_first(fields, "role", "from"), "a role").strip()
    if not name:
        raise BadRecord("a message has no `role` or `from`")
    role = roles.get(name.lower())
    if not role:
        raise BadRecord(f"the role {name!r} is unknown; map it with --role {name}=assistant (or user, system, tool)")
    content = _first(fields, *_CONTENT_KEYS)
    reasoning = _text(_first(fields, "reasoning_content", "reasoning", "thinking"), "the reasoning")
    calls = _objects(_first(fields, "tool_calls", "function_call"), "`tool_calls`")
    if not (calls or reasoning or fields.keys() & _CONTENT_KEYS) and (others := fields.keys() - {"role", "from"}):
        raise BadRecord(f"a message has no `content` or `value`, only {', '.join(map(repr, sorted(others)))[:200]}")
    if role == "function_call":
        role, content, calls = "assistant", None, calls + _objects(content, "a function call")
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
        parts = [json.dumps(content, ensure_ascii=False, default=str)]
    text = ""
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        value = _first(part, "text", "value", "thinking", "content") if isinstance(part, dict) else part
        if kind in ("text", "input_text", "output_text"):
            text += _text(value, "a message's content")
        elif kind in ("reasoning", "thinking"):
            reasoning += _text(value, "the reasoning")
        elif kind == "tool_call":
            calls += _objects(value, "a tool call")
        else:
            raise BadRecord(f"it has content of type {kind!r}, and only text is supported")
    optional = {
        "reasoning_content": reasoning,
        "tool_calls": [_tool_call(call) for call in calls],
        **{name: _text(fields.get(name), f"`{name}`") for name in ("name", "tool_call_id")},
    }
    return {"role": role, "content": text} | {name: value for name, value in optional.items() if value}


def _integers(value: Any, name: str) -> list[int]:
    value = _structure(value, f"`{name}`")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    kinds = set(map(type, value)) if isinstance(value, list) else {str}
    if not kinds <= {int, bool, float} or (float in kinds and any(each % 1 != 0 for each in value)):
        raise BadRecord(f"`{name}` is not a list of integers")
    return list(value if kinds == {int} else map(int, value))


def _token_row(fields: Message) -> Row:
    ids, mask = _integers(fields["input_ids"], "input_ids"), []
    if not ids:
        raise BadRecord("`input_ids` is empty")
    if fields.get("loss_mask") is not None:
        mask = _integers(fields["loss_mask"], "loss_mask")
    elif isinstance(fields.get("labels"), list):
        mask = [int(label != -100) for label in _integers(fields["labels"], "labels")]
    else:
        return Row(ids, [], number_of(ids))
    if len(mask) != len(ids):
        raise BadRecord(f"`input_ids` has {len(ids)} entries and `loss_mask` has {len(mask)}")
    if not set(mask) <= {0, 1}:
        raise BadRecord("`loss_mask` holds values other than 0 and 1")
    if 1 not in mask:
        raise BadRecord("it has no trainable token: `loss_mask` is all 0")
    conversation = fields.get("conversation")
    if not isinstance(conversation, int) or not 0 <= conversation < 2**64:
        conversation = number_of(fields.get("primary_id") or ids[: mask.index(1)] or ids)
    return Row(ids, mask, conversation, fields.get("cut_off") is True)


def _no_column(wanted: str, fields: Message, flag: str) -> BadRecord:
    found = ", ".join(map(repr, fields))[:200] or "nothing"
    return BadRecord(f"it has no column {wanted}, only {found}; name the right one with {flag}")


class Layouts:
    def __init__(self, data: DataSettings) -> None:
        self._roles = _ROLES | data.role_map
        self._named = [data.column.strip().lower()] if data.column else []
        self._reply_column = data.reply_column and data.reply_column.strip().lower()

    def parse(self, record: Any) -> Chat | Row:
        if isinstance(record, BadRecord):
            raise record
        if isinstance(record, str | list):
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise BadRecord("it is not an object")
        fields = _lower_keys(record)
        if fields.get("input_ids") is not None and _first(fields, *self._named) is None:
            return _token_row(fields)
        messages = self._messages(fields)
        said = [message for message in messages if message]
        if sum(len(message["content"]) for message in said) > MAX_ROW_CHARACTERS:
            raise BadRecord(TOO_LONG)
        if not any(message["role"] == "user" for message in said):
            raise BadRecord("it has no user message")
        system = _text(_first(fields, "system", "system_prompt"), "`system`")
        if system and said[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if messages[-1] and messages[-1]["role"] in ("user", "tool"):
            messages.append(None)
        return Chat(messages, [_tool(tool) for tool in _objects(_first(fields, "tools", "functions"), "`tools`")])

    def _messages(self, fields: Message) -> list[Message | None]:
        known = [name for name in (*self._named, *CHAT_COLUMNS, *PROMPT_COLUMNS) if name in fields]
        if self._named and not set(self._named) & set(fields) and not set(CHAT_COLUMNS) & set(fields):
            known = []
        if not known:
            wanted = self._named[0] if self._named else "messages, conversations, prompt, question or input_ids"
            raise _no_column(wanted, fields, "--column")
        name = next((name for name in known if _first(fields, name) is not None), known[0])
        value = fields[name]
        if value in (None, []) or (isinstance(value, str) and not value.strip()):
            raise BadRecord(f"`{name}` is empty")
        if isinstance(value, str) and (name in (*CHAT_COLUMNS, "turns") or value.startswith('[{"')):
            value = _structure(value, f"`{name}`")
        if isinstance(value, list) and len(value) > MAX_MESSAGES:
            raise BadRecord(f"it has more than the limit of {MAX_MESSAGES} messages")
        reply = None if name in CHAT_COLUMNS else self._reply(fields)
        if name in CHAT_COLUMNS or (isinstance(value, list) and any(isinstance(each, dict) for each in value)):
            messages = self._listed(value, name)
        elif isinstance(value, list):
            return [each for turn in value for each in (_said("user", turn), None)]
        else:
            extra = _first(fields, "input", "context") if name == "instruction" else None
            prompt = "\n".join(_text(each, f"`{name}`") for each in (value, extra) if each is not None)
            messages = [*self._history(fields.get("history")), _said("user", prompt)]
        if isinstance(reply, list) and all(isinstance(each, dict) for each in reply):
            return messages + self._listed(reply, "the reply")
        return messages if reply is None else [*messages, _said("assistant", reply)]

    def _reply(self, fields: Message) -> Any:
        if self._reply_column and self._reply_column not in fields:
            raise _no_column(self._reply_column, fields, "--reply-column")
        return _first(fields, *([self._reply_column] if self._reply_column else REPLY_COLUMNS))

    def _listed(self, value: Any, name: str) -> list[Message | None]:
        return [_message(_lower_keys(each), self._roles) for each in _objects(value, f"`{name}`")]

    def _history(self, value: Any) -> list[Message | None]:
        """Alpaca's earlier turns, as pairs of a prompt and a reply."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            return [_said(role, text) for pair in value for role, text in zip(("user", "assistant"), pair, strict=True)]
        return self._listed(value, "history") if isinstance(value, list) else []


def _said(role: str, text: Any) -> Message:
    return {"role": role, "content": _text(text, f"the {role}'s message")}
