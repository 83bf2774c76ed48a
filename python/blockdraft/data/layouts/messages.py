"""Lists of messages in any layout become OpenAI's, with one message for each turn of the assistant."""

import re
from typing import Any

from blockdraft.data.layouts.content import Content, plain_text, result_text, tool_result
from blockdraft.data.layouts.tools import tool_call
from blockdraft.data.layouts.values import Fields, first, is_empty, lower_keys, names_of, number, objects, text
from blockdraft.data.rows import TRAINED, BadRecord, Message
from blockdraft.settings.data import ROLES

MAX_MESSAGES = 1000

ROLE_NAMES = {role: role for role in ROLES} | {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "function_response"), "tool"),
    **dict.fromkeys(("tool_response", "ipython"), "tool"),
    "tool_call": "function_call",
}
WEIGHT_KEYS = ("loss", "train", "training", "weight", "loss_weight", "loss_scale")

_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")
_PAIR_KEYS = {"input": "user", "output": "assistant"}
# They have a meaning for other programs, which we do not follow.
_UNREAD_KEYS = (
    *("train_detail", "training_detail", "reasoning_training_detail"),
    *("function_calls", "functions", "tools", "tool_responses", "channel", "recipient", "prefix"),
)
_ONLY_REASONING = re.compile(r"\s*(<think>((?!</think>).)*</think>\s*)?", re.DOTALL)
_HIDDEN_REASONING = "its reasoning is encrypted or only summarised, and is left out"
_PARTLY_TRAINED = "a reply is marked as trained only in part, and all of it is trained"


def require_few(count: int) -> None:
    if count > MAX_MESSAGES:
        raise BadRecord(f"it has more than the limit of {MAX_MESSAGES} messages")


def refuse_media(fields: Fields) -> None:
    for name in _MEDIA_KEYS:
        if fields.get(name):
            raise BadRecord(f"it has `{name}`, and only text is supported")


def said(role: str, words: Any) -> Message:
    return {"role": role, "content": text(words, f"the {role}'s message")}


class MessageReader:
    """Reads the messages of one record, and collects notes on what it does not follow."""

    def __init__(self, roles: dict[str, str]) -> None:
        self._roles = roles
        self.notes: list[str] = []

    def listed(self, value: Any, what: str) -> list[Message]:
        if isinstance(value, list):
            require_few(len(value))
        entries = objects(value, what)
        require_few(len(entries))
        return [message for entry in entries for message in self._entry(lower_keys(entry))]

    def joined(self, messages: list[Message | None]) -> list[Message | None]:
        """ms-swift and the Responses API give a turn's reasoning, its text and each call an entry of their own."""
        turns: list[Message | None] = []
        for message in messages:
            if not (turns and (turn := turns[-1]) and message and _continues(turn, message)):
                turns.append(message)
                continue
            # In ms-swift the first of several calls speaks for all.
            trained = turn.get(TRAINED, True)
            turns[-1] = whole = one_turn(turn, message)
            if trained != message.get(TRAINED, trained or "tool_calls" not in turn):
                self.notes.append(_PARTLY_TRAINED)
                whole[TRAINED] = True
        return turns

    def _entry(self, fields: Fields) -> list[Message]:
        if name := text(first(fields, "role", "from"), "a role").strip():
            if not (role := self._roles.get(name.lower())):
                raise BadRecord(
                    f"the role {name!r} is unknown; map it with --role {name}=assistant (or user, system, tool)"
                )
            return self._message(role, fields)
        if messages := self._item(fields) or self._pair(fields):
            return messages
        kind = fields.get("type")
        raise BadRecord("a message has no `role` or `from`" + (f", and its type {kind!r} is unknown" if kind else ""))

    def _item(self, fields: Fields) -> list[Message]:
        """Those items of the Responses API that have no role."""
        match fields.get("type"):
            case "function_call":
                return self._message("assistant", {"tool_calls": [fields]})
            case "function_call_output":
                return [tool_result(fields.get("output"), fields.get("call_id"))]
            case "reasoning":
                if not (reasoning := plain_text(fields.get("content"))):
                    self.notes.append(_HIDDEN_REASONING)
                return self._message("assistant", {"content": "", "reasoning": reasoning})
        return []

    def _pair(self, fields: Fields) -> list[Message]:
        """An exchange in one object, as in {"human": ..., "assistant": ...}."""
        roles = _PAIR_KEYS | self._roles
        spoken = {roles[name]: value for name, value in fields.items() if name in roles and not is_empty(value)}
        if "user" not in spoken or not spoken.keys() <= {"system", "user", "assistant"}:
            return []
        weights = {name: fields[name] for name in WEIGHT_KEYS if name in fields}
        return [
            message
            for role in ("system", "user", "assistant")
            if role in spoken
            for message in self._message(role, {"content": spoken[role]} | (weights if role == "assistant" else {}))
        ]

    def _message(self, role: str, fields: Fields) -> list[Message]:
        refuse_media(fields)
        self.notes += [f"a message's `{name}` is not read" for name in _UNREAD_KEYS if fields.get(name)]
        value = first(fields, *_CONTENT_KEYS)
        content = Content(
            reasoning=text(first(fields, "reasoning_content", "reasoning", "thinking"), "the reasoning"),
            calls=objects(first(fields, "tool_calls", "function_call"), "`tool_calls`"),
        )
        others = {name: fields[name] for name in sorted(fields.keys() - {"role", "from"})}
        if content == Content() and not fields.keys() & _CONTENT_KEYS and others:
            raise BadRecord(f"a message has no `content` or `value`, only {names_of(others)}")
        if role == "function_call":
            role, content.calls = "assistant", content.calls + objects(value, "a function call")
        else:
            content.add(result_text(value) if role == "tool" else value)
        if content.hides_reasoning:
            self.notes.append(_HIDDEN_REASONING)
        optional = {
            "reasoning_content": content.reasoning,
            "tool_calls": [tool_call(call) for call in content.calls],
            **{name: text(fields.get(name), f"`{name}`") for name in ("name", "tool_call_id")},
        }
        message = said(role, content.text) | {name: each for name, each in optional.items() if each}
        if (
            trained := self._is_trained(fields, value if role == "assistant" else None)
        ) is not None and role == "assistant":
            message[TRAINED] = trained
        elif trained:
            self.notes.append(f"a {role} message is marked as trained, but only the assistant's turns are")
        if content.results and message == said(role, ""):
            return content.results
        return [*content.results, message]

    def _is_trained(self, fields: Fields, content: Any) -> bool | None:
        """None if the data does not say. A part of the content may have a weight of its own."""
        own = _weight(fields)
        listed = content if isinstance(content, list) else []
        parts = [_weight(part) if isinstance(part, dict) else None for part in listed]
        weights = {own if weight is None else weight for weight in parts} or {own}
        if weights == {None}:
            return None
        if weights - {None, 0, 1}:
            self.notes.append("a weight other than 0 counts as 1")
        if 0 in weights and len(weights) > 1:
            self.notes.append(_PARTLY_TRAINED)
        return weights != {0}


def _weight(fields: Fields) -> float | None:
    weights = [number(fields[name], f"`{name}`") for name in WEIGHT_KEYS if not is_empty(fields.get(name))]
    return min(weights, default=None)


def _continues(turn: Message, message: Message) -> bool:
    """Two texts are two turns, unless they were parted to give them different weights."""
    if turn["role"] != "assistant" or message["role"] != "assistant":
        return False
    if "tool_calls" in turn:
        return not message["content"]
    return not message["content"] or TRAINED in turn | message or bool(_ONLY_REASONING.fullmatch(turn["content"]))


def one_turn(turn: Message, rest: Message) -> Message:
    whole = turn | rest
    for name in ("content", "reasoning_content", "tool_calls"):
        if name in turn and name in rest:
            whole[name] = turn[name] + rest[name]
    return whole
