"""Makes token rows from a conversation, one reply at a time.

Each reply follows exactly the prompt that a server would build for it. It joins the previous row if that row is a
prefix of this prompt, and starts a new row otherwise, as when a template drops earlier reasoning.
"""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from blockdraft.data.keys import number_of
from blockdraft.data.rows import CUT_OFF, TRAINED, BadRecord, Chat, LongPrompt, Message, Reply, Row
from blockdraft.data.templates import omissions
from blockdraft.data.templates.long_chats import TurnEncoder, TurnRenderer
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.errors import UserError

# Which replies the target writes.
Writes = Literal["none", "missing", "all"]

MOST_TIMES_TRAINED = 3
NO_PROMPT = "it has no prompt: its first token is already trained, so set the prompt's loss_mask to 0"


def times_trained(share: float) -> int:
    """How often an epoch holds a conversation that the target wrote again, if it does so for `share` of them.

    Only its own replies teach whole blocks, so they are repeated until they are about half of the data.
    """
    return max(1, min(round((1 - share) / share), MOST_TIMES_TRAINED)) if share else 1


@dataclass
class Transcript:
    """The rows of one conversation."""

    conversation: int
    max_length: int
    rows: list[Row] = field(default_factory=list)
    written: list[Reply] = field(default_factory=list)
    kept: int = 0  # replies of the data's own
    cut: bool = False
    dropped: int = 0  # turns that begin past the limit
    unanswered: int = 0
    shortest_prompt: int = 0  # in tokens, of those looked at
    notes: list[str] = field(default_factory=list)
    times: int = 1  # that its rows are stored

    @property
    def repeated_tokens(self) -> int:
        shorter = sorted(self.rows, key=lambda row: len(row.ids))[:-1]
        return sum(row.mask.count(0) for row in shorter)

    def has_room(self, prompt: list[int]) -> bool:
        if not prompt:
            raise BadRecord("its prompt is empty")
        self.shortest_prompt = min(self.shortest_prompt or len(prompt), len(prompt))
        return len(prompt) < self.max_length

    def drop(self, turns: int) -> None:
        self.dropped += turns
        self.cut = True

    def add(self, prompt: list[int], reply: Reply) -> None:
        if not self.rows or prompt[: len(self.rows[-1].ids)] != self.rows[-1].ids:
            self.rows.append(Row([], [], self.conversation))
        row, tokens = self.rows[-1], reply.tokens[: self.max_length - len(prompt)]
        row.mask += [0] * (len(prompt) - len(row.ids)) + [1] * len(tokens)
        row.ids = prompt + tokens
        row.cut_off |= reply.cut_off or len(tokens) < len(reply.tokens)
        self.cut |= len(tokens) < len(reply.tokens)


# Yields each prompt that the target must answer, and is sent the reply.
Dialogue = Generator[list[int], Reply, Transcript]


def answered(turns: Dialogue, reply_to: Callable[[list[int]], Reply]) -> Transcript:
    """Takes a dialogue to its end, with stand-ins for the target's replies."""
    try:
        prompt = next(turns)
        while True:
            prompt = turns.send(reply_to(prompt))
    except StopIteration as end:
        return cast(Transcript, end.value)


def reply_indices(messages: list[Message | None]) -> list[int]:
    """A greeting before the first user message answers nothing, so it is context."""
    asked = next(index for index, each in enumerate(messages) if each and each["role"] == "user")
    return [index for index, each in enumerate(messages) if index > asked and (not each or each["role"] == "assistant")]


def trained_indices(messages: list[Message | None]) -> list[int]:
    indices = [index for index in reply_indices(messages) if (messages[index] or {}).get(TRAINED, True)]
    if not indices:
        raise BadRecord("it has no reply that is marked as trained")
    return indices


class _ChatTurns:
    def __init__(self, chat: Chat, tokenizer: Tokenizer, max_length: int, writes: Writes) -> None:
        self._chat, self._tokenizer, self._writes = chat, tokenizer, writes
        self._template = tokenizer.template.for_chat(chat)
        self._encoder = TurnEncoder(tokenizer, self._template.end_of_turn)
        # The target's replies take their places here as they are written.
        self._history = [message or {} for message in chat.messages]
        own = [index for index in reply_indices(chat.messages) if chat.messages[index]]
        self._renderer = TurnRenderer(self._template, self._history, chat.tools, own)
        self._checked = 0  # messages that have been looked for in a prompt
        opening = next(message["content"] for message in self._history if message.get("role") == "user")
        self._transcript = Transcript(number_of(opening.strip()), max_length, notes=[*chat.notes])

    def dialogue(self) -> Dialogue:
        transcript, turns = self._transcript, trained_indices(self._chat.messages)
        if self._writes == "none":
            answered = list(itertools.takewhile(self._history.__getitem__, turns))
            turns, transcript.unanswered = answered, len(turns) - len(answered)
        is_full = False
        for done, index in enumerate(turns):
            # A prompt can be shorter than the last only after a user's message, when earlier reasoning is dropped.
            follows_user = self._history[index - 1]["role"] == "user"
            if not is_full or follows_user:
                is_full = not (yield from self._turn(index))
            if is_full and (follows_user or not self._history[index]):
                transcript.drop(len(turns) - done)
                break
            if is_full:
                transcript.drop(1)
        return transcript

    def _turn(self, index: int) -> Generator[list[int], Reply, bool]:
        """Returns whether there was room for it."""
        text = self._renderer.prompt(index)
        prompt = self._encoder.prompt(text)
        if not self._transcript.has_room(prompt):
            return False
        self._check_prompt(index, text)
        if self._history[index] and self._writes != "all":
            reply = self._kept(index, text)
        else:
            reply = yield prompt
            self._transcript.written.append(reply)
            # The data's tool results answer the data's calls, so those calls stay in the history.
            if "tool_calls" not in self._history[index]:
                self._history[index] = self._template.said(text, self._tokenizer.words_of(reply))
        self._transcript.add(prompt, reply)
        return True

    def _check_prompt(self, index: int, text: str) -> None:
        notes, new = self._transcript.notes, self._history[self._checked : index + 1]
        if not self._checked:
            notes += omissions.of_settings(text, self._chat)
        notes += omissions.of_history(text, new[:-1])
        if any("tool_calls" in message for message in new) and not self._template.prints_tool_calls:
            notes.append("the chat template has no form for tool calls, so they become JSON in the assistant's text")
        self._checked = index + 1

    def _kept(self, index: int, prompt: str) -> Reply:
        message, text = self._history[index], self._renderer.reply(index, prompt)
        self._transcript.notes += omissions.of_reply(text, message)
        self._transcript.kept += 1
        if cut_off := message.get(CUT_OFF, False):
            text = self._template.unfinished(text, message)
        if not (tokens := self._encoder.reply(text)):
            raise BadRecord("it has a reply of which the chat template prints nothing")
        return Reply(tokens, cut_off)


def trained_spans(mask: list[int]) -> list[tuple[int, int]]:
    """The start and the end of each run of trained tokens, which is one reply."""
    lengths = [(trained, len(list(run))) for trained, run in itertools.groupby(mask)]
    ends = itertools.accumulate(length for _, length in lengths)
    return [(end - length, end) for (trained, length), end in zip(lengths, ends, strict=True) if trained]


def _token_dialogue(row: Row, max_length: int, writes: Writes) -> Dialogue:
    transcript, spans = Transcript(row.conversation, max_length), trained_spans(row.mask)
    if row.mask and writes != "all":
        if row.mask[0] or transcript.has_room(row.ids[: spans[0][0]]):
            ends = [end for start, end in spans if start < max_length]
            length = len(row.ids) if len(row.ids) <= max_length else min(ends[-1], max_length)
            cut_off = row.cut_off or ends[-1] > length
            transcript.rows = [Row(row.ids[:length], row.mask[:length], row.conversation, cut_off)]
            transcript.kept, transcript.dropped = len(ends), len(spans) - len(ends)
            transcript.cut = length < len(row.ids)
    elif writes != "none":
        if row.mask[:1] == [1]:
            raise BadRecord(NO_PROMPT)
        prompt: list[int] = []
        position = 0
        for start, end in spans or [(len(row.ids), len(row.ids))]:
            prompt, position = prompt + row.ids[position:start], end
            if not transcript.has_room(prompt):
                transcript.drop(len(spans) - len(transcript.written))
                break
            reply = yield prompt
            transcript.written.append(reply)
            transcript.add(prompt, reply)
            prompt = prompt + reply.tokens
    return transcript


def read_back(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """A lone prompt may be a whole chat with the template already applied."""
    first = chat.messages[0]
    if first and chat.messages[1:] == [None] and (messages := tokenizer.template.messages_of(first["content"])):
        return replace(chat, messages=[*messages, None] if messages[-1]["role"] == "user" else [*messages])
    return chat


def require_known_tokens(row: Row, place: str, tokenizer: Tokenizer) -> None:
    for token in (min(row.ids), max(row.ids)):
        if not 0 <= token < tokenizer.vocabulary_size:
            raise UserError(
                f"{place}: token id {token} is outside the target's vocabulary of {tokenizer.vocabulary_size}. "
                "Make the rows with this target's tokenizer."
            )


def has_own_reply(item: Chat | Row, tokenizer: Tokenizer) -> bool:
    if isinstance(item, Row):
        return bool(item.mask)
    messages = read_back(item, tokenizer).messages
    return any(message and message["role"] == "assistant" and message.get(TRAINED, True) for message in messages)


def dialogue(item: Chat | Row, place: str, tokenizer: Tokenizer, max_length: int, writes: Writes) -> Dialogue:
    if isinstance(item, Chat):
        transcript = yield from _ChatTurns(read_back(item, tokenizer), tokenizer, max_length, writes).dialogue()
    else:
        require_known_tokens(item, place, tokenizer)
        transcript = yield from _token_dialogue(item, max_length, writes)
    if not transcript.rows and transcript.shortest_prompt:
        raise LongPrompt(transcript.shortest_prompt, max_length)
    if not transcript.rows:
        raise BadRecord(
            "it is a prompt with no reply; `blockdraft regenerate` and `blockdraft train` write replies, "
            "and --reply-column names a column that holds them, such as `answer`"
        )
    return transcript
