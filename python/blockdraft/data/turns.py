"""Makes token rows from a conversation, one reply at a time.

Each reply follows exactly the prompt that a server would build for it. It joins the previous row if that row is a
prefix of this prompt, and starts a new row otherwise, as when a template drops earlier reasoning.
"""

import itertools
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal

from blockdraft.data.keys import number_of
from blockdraft.data.rows import BadRecord, Chat, Message, Reply, Row
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.errors import UserError

# Which replies the target writes.
Writes = Literal["none", "missing", "all"]


@dataclass
class Transcript:
    """The rows of one conversation."""

    conversation: int
    max_length: int
    rows: list[Row] = field(default_factory=list)
    written: list[Reply] = field(default_factory=list)
    kept: int = 0  # replies of the data's own
    cut: bool = False

    def has_room(self, prompt: list[int]) -> bool:
        if not prompt:
            raise BadRecord("its prompt is empty")
        if len(prompt) >= self.max_length:
            if not self.rows:
                raise BadRecord(f"its prompt of {len(prompt):,} tokens fills --max-length {self.max_length}")
            self.cut = True
        return len(prompt) < self.max_length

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


def _chat_dialogue(chat: Chat, tokenizer: Tokenizer, max_length: int, writes: Writes) -> Dialogue:
    template = tokenizer.template
    opening = next(message["content"] for message in chat.messages if message and message["role"] == "user")
    transcript = Transcript(number_of(opening.strip()), max_length)
    history: list[Message] = []
    for message in chat.messages:
        # A greeting before the first user message answers nothing, so it is context.
        if message and (message["role"] != "assistant" or all(each["role"] != "user" for each in history)):
            history.append(message)
            continue
        if message is None and writes == "none":
            break
        text = template.prompt(history, chat.tools)
        prompt = tokenizer.encode(text)
        if not transcript.has_room(prompt):
            break
        if message and writes != "all":
            reply = Reply(_continuation(tokenizer, text, prompt, template.reply(history, chat.tools, text, message)))
            transcript.kept += 1
        else:
            reply = yield prompt
            transcript.written.append(reply)
            # The data's tool results answer the data's calls, so those calls stay in the history.
            if not message or "tool_calls" not in message:
                ended = bool(reply.tokens) and reply.tokens[-1] in tokenizer.stop_tokens
                message = template.said(text, tokenizer.decode(reply.tokens[:-1] if ended else reply.tokens))
        transcript.add(prompt, reply)
        history.append(message)
    return transcript


def _continuation(tokenizer: Tokenizer, prompt_text: str, prompt: list[int], text: str) -> list[int]:
    """Tokenised in its context, unless a token would then span the end of the prompt."""
    whole = tokenizer.encode(prompt_text + text)
    return whole[len(prompt) :] if whole[: len(prompt)] == prompt else tokenizer.encode(text)


def _token_dialogue(row: Row, max_length: int, writes: Writes) -> Dialogue:
    transcript = Transcript(row.conversation, max_length)
    if row.mask and writes != "all":
        if row.mask[0] or transcript.has_room(row.ids[: row.mask.index(1)]):
            transcript.cut = len(row.ids) > max_length
            cut_off = row.cut_off or 1 in row.mask[max_length:]
            transcript.rows = [Row(row.ids[:max_length], row.mask[:max_length], row.conversation, cut_off)]
            transcript.kept = sum(trained for trained, _ in itertools.groupby(row.mask[:max_length]))
    elif writes != "none":
        # Each run of trained tokens is a reply, and so is what follows a bare prompt.
        pairs = zip(row.ids, row.mask, strict=True) if row.mask else [*((each, 0) for each in row.ids), (0, 1)]
        prompt: list[int] = []
        for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            if not trained:
                prompt = prompt + [token for token, _ in run]
            elif not prompt:
                raise BadRecord(
                    "it has no prompt: its first token is already trained, so set the prompt's loss_mask to 0"
                )
            elif transcript.has_room(prompt):
                reply = yield prompt
                transcript.written.append(reply)
                transcript.add(prompt, reply)
                prompt = prompt + reply.tokens
    return transcript


def _read_back(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """A lone prompt may be a whole chat with the template already applied."""
    first = chat.messages[0]
    if first and chat.messages[1:] == [None] and (messages := tokenizer.template.messages_of(first["content"])):
        return Chat([*messages, None] if messages[-1]["role"] == "user" else [*messages], chat.tools)
    return chat


def has_own_reply(item: Chat | Row, tokenizer: Tokenizer) -> bool:
    if isinstance(item, Row):
        return bool(item.mask)
    return any(message and message["role"] == "assistant" for message in _read_back(item, tokenizer).messages)


def dialogue(item: Chat | Row, place: str, tokenizer: Tokenizer, max_length: int, writes: Writes) -> Dialogue:
    if isinstance(item, Chat):
        transcript = yield from _chat_dialogue(_read_back(item, tokenizer), tokenizer, max_length, writes)
    else:
        for token in (min(item.ids), max(item.ids)):
            if not 0 <= token < tokenizer.vocabulary_size:
                raise UserError(
                    f"{place}: token id {token} is outside the target's vocabulary of {tokenizer.vocabulary_size}. "
                    "Make the rows with this target's tokenizer."
                )
        transcript = yield from _token_dialogue(item, max_length, writes)
    if not transcript.rows:
        raise BadRecord(
            "it is a prompt with no reply; `blockdraft regenerate` and `blockdraft train` write replies, "
            "and --reply-column names a column that holds them, such as `answer`"
        )
    return transcript
