"""Makes chats and token rows of logged requests. Only the reply to a request is trained, and never its history."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from blockdraft.data.layouts.chats import ChatReader
from blockdraft.data.layouts.logs import Choice, StoredResponses, choices_of, refuse_unread_response
from blockdraft.data.layouts.messages import MessageReader, one_turn
from blockdraft.data.layouts.token_rows import integers, token_row
from blockdraft.data.layouts.values import Fields, first, is_empty, text
from blockdraft.data.rows import CUT_OFF, TRAINED, BadRecord, Chat, Item
from blockdraft.data.tokenizer import Tokenizer

_FAILED = "its request failed, so it is a prompt with no reply"
# The rest of a request is about sampling, or holds the same text again.
_READ_KEYS = (
    *("messages", "prompt", "system", "tools", "functions", "images"),
    *("chat_template_kwargs", "enable_thinking", "reasoning_effort", "documents"),
)


class RequestReader:
    def __init__(self, roles: dict[str, str], tokenizer: Tokenizer) -> None:
        self._roles, self._tokenizer = roles, tokenizer
        self._stored = StoredResponses()

    def items(self, request: Fields, response: Fields | None, reply: Any, *, failed: bool) -> list[Item]:
        """One for each choice of the `response`. A log with no such object may have the bare `reply`."""
        if failed:
            response = reply = None
        elif not response:
            refuse_unread_response(reply)
        choices = choices_of(response) if response else []
        is_raw = isinstance(choices[0].reply, str) if choices else "model" in request and not request.get("system")
        if is_raw and first(request, "messages", "input") is None:
            choices = choices or ([] if is_empty(reply) else [Choice(text(reply, "its response"), cut_off=False)])
            items = list(self._completions(request, choices))
        else:
            fields = self._as_chat(request, response)
            # A request that ends with the assistant's words may have the reply go on from them.
            continues = bool(request.get("continue_final_message") or "stop_reason" in (response or {}))
            answers: list[Choice | None] = [*choices] or [None]
            items = [self._chat(fields, choice, reply, continues=continues) for choice in answers]
        for item in items:
            if failed and isinstance(item, Chat):
                item.notes.append(_FAILED)
        return items

    def _as_chat(self, request: Fields, response: Fields | None) -> Fields:
        extra = request.get("extra_body")  # of OpenAI's client, which sends its keys beside the others
        given = request | (extra if isinstance(extra, dict) else {})
        fields = {name: given[name] for name in _READ_KEYS if not is_empty(given.get(name))}
        if "messages" not in fields and not is_empty(request.get("input")):
            fields["messages"] = self._stored.whole_input(request, response)
            if instructions := request.get("instructions"):
                fields["messages"] = [{"role": "system", "content": instructions}, *fields["messages"]]
        return fields

    def _chat(self, fields: Fields, choice: Choice | None, bare_reply: Any, *, continues: bool) -> Chat:
        messages = MessageReader(self._roles)
        reader = ChatReader(fields, messages)
        history = messages.joined(reader.opening("messages" if "messages" in fields else "prompt"))
        if choice and not isinstance(choice.reply, str):
            parts = messages.listed(choice.reply, "its response")
        else:
            reply = choice.reply if choice else bare_reply
            parts = [] if is_empty(reply) else reader.turns(reply)
        if any(each["role"] != "assistant" for each in parts):
            raise BadRecord("its response holds turns that are not the assistant's")
        begun = history[-1] if history and history[-1] and history[-1]["role"] == "assistant" else None
        if begun and parts and continues:
            history, parts = history[:-1], [begun, *parts]
        if parts or not begun:  # or else the log keeps each reply at the end of its request
            history = [each | {TRAINED: False} if each and each["role"] == "assistant" else each for each in history]
        if parts:
            history.append(reduce(one_turn, parts) | ({CUT_OFF: True} if choice and choice.cut_off else {}))
        return replace(reader.chat(history), is_logged=None not in history)

    def _completions(self, request: Fields, choices: list[Choice]) -> Iterator[Item]:
        """The server continued the prompt as it stands. With several prompts, each has as many of the choices."""
        if request.get("suffix"):
            raise BadRecord("it has a `suffix`, and the prompt that the server made of it is unknown")
        given = request["prompt"]
        prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        if len(choices) % len(prompts):
            raise BadRecord("its choices cannot be shared out among its prompts")
        share = len(choices) // len(prompts)
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, list):
                ids = integers(prompt, "prompt")
            else:
                prompt = text(prompt, "`prompt`")
                ids = self._tokenizer.encode(prompt, special=request.get("add_special_tokens") is not False)
            if not ids:
                raise BadRecord("`prompt` is empty")
            # Ids outside the vocabulary cannot be decoded, and are refused when the row is used.
            if not choices or min(ids) < 0 or max(ids) >= self._tokenizer.vocabulary_size:
                yield token_row(ids, [], {})
                continue
            for choice in choices[index * share : (index + 1) * share]:
                words = text(choice.reply, "its completion")
                if request.get("echo"):
                    words = words.removeprefix(prompt if isinstance(prompt, str) else self._tokenizer.decode(ids))
                reply = self._tokenizer.continuation(self._tokenizer.decode(ids[-1:]), words)
                yield token_row(ids + reply, [0] * len(ids) + [1] * len(reply), {"cut_off": choice.cut_off})
