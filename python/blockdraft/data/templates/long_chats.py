"""Renders and tokenises the turns of a chat without going over all of its history for each.

A template may treat a turn differently by what comes long before it, so each shortcut is checked against the whole.
"""

import itertools
from contextlib import suppress

from blockdraft.data.rows import BadRecord, Message
from blockdraft.data.templates.template import ChatTemplate
from blockdraft.data.tokenizer import Tokenizer

# Below this, rendering all the history is as quick as any shortcut.
SHORT_HISTORY = 24


class TurnRenderer:
    """For the replies of the data's own, at the indices `replies` of `messages`."""

    def __init__(self, template: ChatTemplate, messages: list[Message], tools: list[Message], replies: list[int]):
        self._template, self._messages, self._tools, self._replies = template, messages, tools, replies
        self._text = ""
        self._spans: dict[int, tuple[int, int]] = {}  # of replies in that text
        self._is_local = True  # whether a turn's text has followed from the turn before it

    def prompt(self, index: int) -> str:
        if index in self._spans:
            return self._text[: self._spans[index][0]]
        return self._template.prompt(self._messages[:index], self._tools)

    def reply(self, index: int, prompt: str) -> str:
        if index in self._spans:
            return self._text[slice(*self._spans[index])]
        reply = self._template.reply(self._messages[:index], self._tools, prompt, self._messages[index])
        if index > SHORT_HISTORY and self._is_local:
            self._look_ahead(index, prompt + reply)
        return reply

    def _look_ahead(self, start: int, text: str) -> None:
        """Renders the turns that only add to `text`, which ends with the reply at `start`."""
        pieces, spans, length = [text], {}, len(text)
        with suppress(BadRecord):  # the full history will show whether the template really refuses the turn
            for previous, index in itertools.pairwise(self._replies[self._replies.index(start) :]):
                if not (added := self._added(previous, index)):
                    break
                pieces += added
                spans[index] = (length + len(added[0]), length := length + sum(map(len, added)))
        self._text, self._spans = "".join(pieces), {}
        if spans:
            last = max(spans)
            with suppress(BadRecord):
                if self._text == "".join(self._exchange(self._messages[:last], self._messages[last])):
                    self._spans = spans
            self._is_local = bool(self._spans)

    def _added(self, previous: int, index: int) -> tuple[str, str] | None:
        """The text between two replies and the second of them, from a chat that has only its opening before them."""
        opening = self._messages[: self._replies[0]]
        before = "".join(self._exchange(opening, self._messages[previous]))
        prompt, reply = self._exchange(opening + self._messages[previous:index], self._messages[index])
        return (prompt[len(before) :], reply) if prompt.startswith(before) else None

    def _exchange(self, history: list[Message], message: Message) -> tuple[str, str]:
        prompt = self._template.prompt(history, self._tools)
        return prompt, self._template.reply(history, self._tools, prompt, message)


class TurnEncoder:
    """No token spans an end-of-turn token, so what a prompt shares with the last one, up to such a token, is kept."""

    def __init__(self, tokenizer: Tokenizer, end_of_turn: str) -> None:
        self._tokenizer, self._end = tokenizer, end_of_turn
        self._head, self._tail = "", ""  # of the last prompt
        self._head_ids: list[int] = []

    def prompt(self, text: str) -> list[int]:
        if not text.startswith(self._head + self._end):
            self._head, self._head_ids = "", []
        ids = self._head_ids + self._tokenizer.encode(text[len(self._head) :])
        if self._end and (cut := text.rfind(self._end)) > len(self._head):
            tail = self._tokenizer.encode(text[cut:])
            if ids[-len(tail) :] == tail and self._tokenizer.decode(tail[:1]) == self._end:
                self._head, self._head_ids = text[:cut], ids[: -len(tail)]
        self._tail = text[len(self._head) :]
        return ids

    def reply(self, text: str) -> list[int]:
        """To the last prompt."""
        return self._tokenizer.continuation(self._tail, text)
