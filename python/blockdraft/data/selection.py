"""Chooses the conversations that --dedupe, --sample and --mix leave.

A first pass over the sources keeps a few bytes for each conversation. The sources then stream those that were chosen.
"""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.console import say, warn
from blockdraft.data.chunks import Chunk, chosen_rows, open_chunks, row_count, rows_of
from blockdraft.data.keys import key_of, number_of, number_of_bytes
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import TRAINED, BadRecord, Chat, Counts, Item, Row, counted
from blockdraft.data.sources import Source, find_sources
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.reply_progress import Progress
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

# It is part of the key of the rows, so raise it when the same settings choose other conversations.
VERSION = 1
PROGRESS_EVERY = 1024

Flags = NDArray[np.bool_]


def _token_mark(ids: NDArray[Any], mask: NDArray[Any]) -> int:
    prompt = ids[mask == 0] if len(mask) == len(ids) and not mask.all() else ids
    return number_of_bytes(prompt.astype("<i8").tobytes()) << 1 | (not mask.any())


def _mark(item: Chat | Row) -> int:
    """A hash of all but the replies, and below it a bit that is set if one is missing."""
    if isinstance(item, Row):
        try:
            return _token_mark(np.array(item.ids, np.int64), np.array(item.mask))
        except OverflowError:  # it is refused when the rows are made
            return 0
    prompt = [
        (each["role"], each["content"].strip(), each.get("tool_calls"))
        for each in item.messages
        if each and (each["role"] != "assistant" or not each.get(TRAINED, True))
    ]
    return number_of(prompt, item.tools, item.variables) << 1 | (None in item.messages)


def _first_of_each_prompt(marks: NDArray[np.uint64]) -> Flags:
    """One that has its replies goes before any that lacks them."""
    order = np.argsort(marks, kind="stable")
    is_first = np.zeros(len(marks), bool)
    is_first[order[np.unique(marks[order] >> np.uint64(1), return_index=True)[1]]] = True
    return is_first


def _lowest(draws: NDArray[np.uint64], candidates: Flags, count: int) -> Flags:
    """So a larger sample contains every smaller one, and needs none of its replies written again."""
    places = np.flatnonzero(candidates)
    chosen = np.zeros(len(draws), bool)
    chosen[places[np.argsort(draws[places], kind="stable")[:count]]] = True
    return chosen


def quotas(weights: list[Fraction], available: list[int], most: int | None) -> list[int]:
    """As many as can be had in these proportions with no repeats. Rounding favours the largest remainders."""
    shares = [weight / sum(weights) for weight in weights]
    total = min(math.floor(count / share) for count, share in zip(available, shares, strict=True) if share)
    total = min(total, most or total)
    counts = [math.floor(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - total * shares[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


@dataclass(frozen=True)
class _Choice:
    """For each conversation of a source. Bad records are not among them."""

    is_distinct: Flags
    is_chosen: Flags

    def counts(self, name: str) -> Counts:
        distinct, chosen = int(self.is_distinct.sum()), int(self.is_chosen.sum())
        return Counts(name, duplicates=len(self.is_distinct) - distinct, not_chosen=distinct - chosen)


@dataclass
class _Selection:
    """Nothing is read until a source is, so rows that are already stored cost no pass."""

    sources: list[Source]
    data: DataSettings
    tokenizer: Tokenizer
    seed: int
    in_place: bool
    progress: Progress

    @cached_property
    def keys(self) -> dict[bool, str]:
        """With and without the files' dates. What is chosen of one source depends on all of them."""
        facts = (VERSION, self.seed, self.in_place)
        return {dated: key_of(facts, [each.key(dated=dated) for each in self.sources]) for dated in (False, True)}

    @cached_property
    def choices(self) -> list[_Choice]:
        surveys = [self._survey(source) for source in self.sources]
        ends = np.cumsum(list(map(len, surveys)))[:-1]
        marks = np.concatenate(surveys)
        is_distinct = _first_of_each_prompt(marks) if self.data.dedupe else np.ones(len(marks), bool)
        # NumPy promises that this generator's raw numbers never change.
        draws = [np.random.PCG64([self.seed, index]).random_raw(len(each)) for index, each in enumerate(surveys)]
        distinct = np.split(is_distinct, ends)
        if self.data.mix:
            chosen = list(map(_lowest, draws, distinct, self._quotas([int(each.sum()) for each in distinct])))
        else:
            chosen = np.split(_lowest(np.concatenate(draws), is_distinct, self.data.sample or len(marks)), ends)
        choices = list(map(_Choice, distinct, chosen))
        self._report(choices)
        return choices

    def _survey(self, source: Source) -> NDArray[np.uint64]:
        """A mark for each conversation, which is 0 unless --dedupe needs it."""
        marks, first_problem = array("Q"), ""
        if self.in_place and (chunks := open_chunks(source.files, self.data.max_rows)):
            if not self.data.dedupe:
                return np.zeros(row_count(chunks), np.uint64)
            marks.extend(_token_mark(*row) for chunk in chunks for row in rows_of(chunk))
            return np.array(marks, np.uint64)
        for place, item in read_items(source, self.data, self.tokenizer):
            if len(marks) % PROGRESS_EVERY == 0:
                self.progress(f"Choosing from {source.name}", len(marks), None)
            if isinstance(item, BadRecord):
                first_problem = first_problem or f" {place}: {item}."
            else:
                marks.append(_mark(item) if self.data.dedupe else 0)
        if not marks:
            raise UserError(f"No row of {source.name} can be used.{first_problem or ' It holds none.'}")
        return np.array(marks, np.uint64)

    def _quotas(self, available: list[int]) -> list[int]:
        for source, weight, count in zip(self.sources, self.data.weights, available, strict=True):
            if weight and not count:
                raise UserError(f"--mix has nothing to take from {source.name}: other sources have all its prompts.")
        return quotas(self.data.weights, available, self.data.sample)

    def _report(self, choices: list[_Choice]) -> None:
        for source, choice in zip(self.sources, choices, strict=True):
            left_out = "".join(f"; {part}" for part in choice.counts(source.name).left_out())
            total = counted(len(choice.is_chosen), "conversation")
            say(f"Taking {choice.is_chosen.sum():,} of the {total} in {source.name}{left_out}")
        if self.data.sample and (taken := sum(each.is_chosen.sum() for each in choices)) < self.data.sample:
            condition = " in the proportions of --mix" if self.data.mix else ""
            warn(f"--sample asks for {self.data.sample:,} conversations, and the data has only {taken:,}{condition}.")


@dataclass(frozen=True)
class _SelectedSource(Source):
    selection: _Selection
    index: int

    @property
    def _choice(self) -> _Choice:
        return self.selection.choices[self.index]

    @property
    def is_left_out(self) -> bool:
        return not self._choice.is_chosen.any()

    def key(self, *, dated: bool = True) -> str:
        return key_of(super().key(dated=dated), self.selection.keys[dated], self.index)

    def new_counts(self) -> Counts:
        return self._choice.counts(self.name)

    def chosen_items(self, items: Iterator[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
        flags = iter(self._choice.is_chosen)
        return ((place, item) for place, item in items if isinstance(item, BadRecord) or next(flags, False))

    def chosen_chunks(self, chunks: list[Chunk]) -> list[Chunk]:
        return chosen_rows(chunks, self._choice.is_chosen)


def select_sources(
    data: DataSettings, tokenizer: Tokenizer, seed: int, progress: Progress = lambda *_: None, *, in_place: bool = False
) -> list[Source]:
    """With `in_place`, Arrow token rows will be taken as chunks, and any other source as items."""
    sources = find_sources(data)
    if not data.selects:
        return sources
    if data.mix and len(data.weights) != len(sources):
        given, needed = counted(len(data.weights), "weight"), counted(len(sources), "source")
        raise UserError(f"--mix has {given} for {needed}. Give one for each, in the order of --data.")
    if len(set(data.data)) < len(data.data):
        raise UserError("With --mix, --sample or --dedupe, give each --data only once.")
    selection = _Selection(sources, data, tokenizer, seed, in_place, progress)
    return [_SelectedSource(source.name, source.files, selection, index) for index, source in enumerate(sources)]
