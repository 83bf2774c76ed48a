"""The prompts of any data, for evaluation: one for each turn."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from blockdraft.console import warn
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import BadRecord, Chat, Item, Reply, Row, counted
from blockdraft.data.selection import select_sources
from blockdraft.data.sources import Source, find_sources
from blockdraft.data.tally import Tally
from blockdraft.data.templates.clock import Clock
from blockdraft.data.templates.long_chats import TurnEncoder
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import NO_PROMPT, read_back, require_known_tokens, trained_indices, trained_spans
from blockdraft.settings import DataSettings


class Prompt(NamedTuple):
    tokens: list[int]
    source: str
    # Gives the prompt of the chat's next turn, if that has to wait for the target's reply to this one.
    follow_up: Callable[[Reply], list["Prompt"]] | None = None


@dataclass
class _Reader:
    tokenizer: Tokenizer
    data: DataSettings
    source: Source
    most_prompts: int | None = None  # no further record is read once there are this many
    most_turns: int | None = None  # of each record
    dropped: int = 0  # turns whose prompts are too long

    def chats(self) -> Iterator[list[Prompt]]:
        """The prompts of each record."""
        tally, count = Tally(self.source), 0
        for place, item in read_items(self.source, self.data, self.tokenizer):
            try:
                prompts = self._of_item(item, place)
            except BadRecord as reason:
                tally.skip(place, reason)
                continue
            tally.keep(place, item.notes if isinstance(item, Chat) else [])
            yield prompts
            count += len(prompts)
            if self.most_prompts and count >= self.most_prompts:
                break
        tally.finish()
        if tally.counts.skipped > 1:
            warn(f"{tally.counts.skipped:,} rows of {self.source.name} were skipped in all.")
        if self.dropped:
            turns = counted(self.dropped, "turn")
            warn(f"Leaving out {turns} of {self.source.name}, from where a prompt fills --max-length.")

    def _of_item(self, item: Item, place: str) -> list[Prompt]:
        if isinstance(item, BadRecord):
            raise item
        if isinstance(item, Row):
            prompts, turns = self._of_row(item, place)
        else:
            chat = read_back(item, self.tokenizer)
            indices = trained_indices(chat.messages)[: self.most_turns]
            prompts, turns = list(self._of_chat(chat, indices)), len(indices)
        if not prompts:
            raise BadRecord(f"its prompt fills --max-length {self.data.max_length}")
        self.dropped += 0 if prompts[-1].follow_up else turns - len(prompts)
        return prompts

    def _of_row(self, row: Row, place: str) -> tuple[list[Prompt], int]:
        require_known_tokens(row, place, self.tokenizer)
        starts = [start for start, _ in trained_spans(row.mask)][: self.most_turns] or [len(row.ids)]
        if not starts[0]:
            raise BadRecord(NO_PROMPT)
        fitting = (start for start in starts if start < self.data.max_length)
        return [Prompt(row.ids[:start], self.source.name) for start in fitting], len(starts)

    def _of_chat(self, chat: Chat, indices: list[int]) -> Iterator[Prompt]:
        """Each turn sees the data's own earlier replies, and where it has none the target's."""
        template = self.tokenizer.template.for_chat(chat)
        encoder = TurnEncoder(self.tokenizer, template.end_of_turn)
        for index in indices:
            text = template.prompt([each or {} for each in chat.messages[:index]], chat.tools)
            if not (tokens := encoder.prompt(text)):
                raise BadRecord("its prompt is empty")
            if len(tokens) >= self.data.max_length:
                return
            if chat.messages[index] is None and index != indices[-1]:
                yield Prompt(tokens, self.source.name, partial(self._follow_up, chat, index, text))
                return
            yield Prompt(tokens, self.source.name)

    def _follow_up(self, chat: Chat, index: int, prompt: str, reply: Reply) -> list[Prompt]:
        messages = [*chat.messages]
        messages[index] = self.tokenizer.template.said(prompt, self.tokenizer.words_of(reply))
        later = [each for each in trained_indices(messages) if each > index]
        with suppress(BadRecord):  # `with_follow_ups` counts the chats that end early
            return list(self._of_chat(replace(chat, messages=messages), later))
        return []


def read_prompts(target: Path, data: DataSettings, limit: int | None = None, seed: int = 0) -> list[Prompt]:
    """Whole chats from at most `limit` records of each source, and no more once it has given that many prompts.

    A chat's prompts end at its first missing reply.
    """
    data = replace(data, max_rows=limit or data.max_rows, reply_column=None)
    tokenizer, most = Tokenizer(target, data), None if data.mix else limit  # which would upset the proportions
    sources = select_sources(data, tokenizer, seed)
    chats = (chat for source in sources for chat in _Reader(tokenizer, data, source, most).chats())
    return list(itertools.chain.from_iterable(chats))


def held_out_prompts(target: Path, data: DataSettings, limit: int, clock: Clock) -> list[list[int]]:
    """For `train`: at most `limit` of each source, with the first turns of all chats before any second turn."""
    data = replace(data, max_rows=limit, reply_column=None)
    tokenizer = Tokenizer(target, data, clock)
    readers = (_Reader(tokenizer, data, source, most_turns=limit) for source in find_sources(data))
    return [prompt.tokens for reader in readers for prompt in _earliest_turns(reader, limit)]


def _earliest_turns(reader: _Reader, limit: int) -> list[Prompt]:
    chosen: list[tuple[int, Prompt]] = []
    for prompts in reader.chats():
        for turn in enumerate(prompts):
            bisect.insort(chosen, turn, key=itemgetter(0))
        del chosen[limit:]
        if len(chosen) == limit:
            reader.most_turns = chosen[-1][0] + 1
    if len(chosen) < limit and (waiting := sum(bool(prompt.follow_up) for _, prompt in chosen)):
        warn(
            f"`train` evaluates {counted(waiting, 'chat')} of {reader.source.name} only up to the first missing reply. "
            "`blockdraft eval` measures the later turns too."
        )
    return [prompt for _, prompt in chosen]


def with_follow_ups(prompts: list[Prompt], answer: Callable[[list[list[int]]], list[Reply]]) -> list[Prompt]:
    """Adds the turns that wait for a reply, such as MT-Bench's second questions."""
    every, ended = [*prompts], 0
    while waiting := [(each.tokens, each.follow_up) for each in prompts if each.follow_up]:
        replies = answer([tokens for tokens, _ in waiting])
        later = [follow_up(reply) for (_, follow_up), reply in zip(waiting, replies, strict=True)]
        ended += later.count([])
        prompts = [prompt for each in later for prompt in each]
        every += prompts
    if ended:
        warn(f"Leaving out the last turns of {counted(ended, 'chat')}, as too long or refused by the template.")
    return every
