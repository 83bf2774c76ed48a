"""The prompts of any data, for evaluation."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockdraft.console import warn
from blockdraft.data.building import Skips
from blockdraft.data.clock import Clock
from blockdraft.data.layouts import Layouts
from blockdraft.data.rows import BadRecord, Chat
from blockdraft.data.sources import find_sources
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Writes, dialogue
from blockdraft.settings import DataSettings


class Prompt(NamedTuple):
    tokens: list[int]
    source: str


def read_prompts(
    target: Path, data: DataSettings, limit: int | None = None, clock: Clock | None = None
) -> list[Prompt]:
    """One for each record, from at most `limit` records of each source. A chat is prompted for its first reply,
    unless it holds earlier replies and awaits its last."""
    data = replace(data, max_rows=limit or data.max_rows, reply_column=None)
    tokenizer, layouts = Tokenizer(target, data, clock), Layouts(data)
    prompts: list[Prompt] = []
    for source in find_sources(data):
        skips, before = Skips(source), len(prompts)
        for place, record in source.records(data.max_rows):
            try:
                item = layouts.parse(record)
                writes: Writes = "missing" if isinstance(item, Chat) and item.messages[2:][-1:] == [None] else "all"
                tokens = next(dialogue(item, place, tokenizer, data.max_length, writes), None)
                if tokens is None:
                    raise BadRecord(f"its prompt is longer than --max-length {data.max_length}")
                prompts.append(Prompt(tokens, source.name))
                skips.keep(place)
            except BadRecord as reason:
                skips.add(place, reason)
        skips.require_some(len(prompts) - before)
        if skips.count > 1:
            warn(f"{skips.count:,} rows of {source.name} were skipped in all.")
    return prompts
