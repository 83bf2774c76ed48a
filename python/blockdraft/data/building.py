"""Streams sources through layouts, turns and replies into a folder of token rows."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

from blockdraft.console import warn
from blockdraft.data import store
from blockdraft.data.keys import key_of, key_of_files
from blockdraft.data.layouts import Layouts
from blockdraft.data.replies import NoReply, Progress, ReplyWriter
from blockdraft.data.rows import BadRow, Counts, Reply, Row
from blockdraft.data.settings import DataSettings
from blockdraft.data.sources import Source
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Dialogue, Transcript, Writes, dialogue
from blockdraft.errors import UserError

# Conversations advance together, so that the target gets a full batch of prompts for each turn.
WINDOW = 8192
SKIPS_SHOWN = 10


class Skips:
    """Reports the bad rows of one source: the first few aloud, and all of them in `log`."""

    def __init__(self, source: Source, log: TextIO | None = None) -> None:
        self._source, self._log, self._first = source, log, ""
        self.count = 0

    def add(self, place: str, reason: BadRow) -> None:
        self.count += 1
        self._first = self._first or f"{place}: {reason}."
        if self.count <= SKIPS_SHOWN:
            warn(f"skipped {place}: {reason}")
        if self._log:
            self._log.write(json.dumps({"place": place, "reason": str(reason)}) + "\n")

    def require_some(self, kept: int) -> None:
        if not kept and not self.count:
            raise UserError(f"{self._source.name} holds no rows.")
        if not kept:
            raise UserError(f"None of the {self.count:,} rows of {self._source.name} can be used. {self._first}")


def _step(turns: Dialogue, reply: Reply | BadRow | None) -> list[int] | Transcript | BadRow:
    """The conversation's next prompt, or its outcome."""
    if isinstance(reply, BadRow):
        return reply
    try:
        return next(turns) if reply is None else turns.send(reply)
    except StopIteration as end:
        transcript: Transcript = end.value
        return transcript
    except BadRow as reason:
        return reason


@dataclass
class Builder:
    tokenizer: Tokenizer
    data: DataSettings
    progress: Progress
    writes: Writes = "none"
    writer: ReplyWriter | None = None

    def key(self, sources: list[Source]) -> str:
        """Changes with anything that could change the rows."""
        settings = replace(self.data, data=(), chat_template=None)
        files = [key_of_files(source.files) for source in sources]
        versions = (store.FORMAT, metadata.version("transformers"))
        return key_of(versions, files, settings, self.tokenizer.key, self.writes, self.writer and self.writer.key)

    def build(self, sources: list[Source], folder: store.RowFolder, key: str, journal: Path) -> list[Counts]:
        if counts := folder.finished(key):
            counts = [replace(each, name=source.name) for each, source in zip(counts, sources, strict=True)]
        else:
            counts = [Counts(source.name) for source in sources]
            with (folder.draft / store.SKIPPED).open("w") as log:
                rows = (self._rows(*each, journal, log) for each in zip(sources, counts, strict=True))
                folder.write(itertools.chain.from_iterable(rows))
            folder.commit(key, counts)
        if skipped := sum(each.skipped for each in counts):
            warn(f"{skipped:,} rows were skipped. {folder.path / store.SKIPPED} lists them with the reasons.")
        if failed := sum(each.failed for each in counts):
            warn(f"The server failed on {failed:,} of those. Run the same command again to retry them.")
        return counts

    def _rows(self, source: Source, counts: Counts, journal: Path, log: TextIO) -> Iterator[Row]:
        skips, trained = Skips(source, log), 0
        for place, outcome in self._outcomes(source, journal):
            if isinstance(outcome, BadRow):
                skips.add(place, outcome)
                counts.failed += isinstance(outcome, NoReply)
                continue
            counts.cut += outcome.cut
            counts.written += len(outcome.written)
            counts.cut_off += sum(reply.cut_off for reply in outcome.written)
            counts.rows += len(outcome.rows)
            counts.tokens += sum(len(row.ids) for row in outcome.rows)
            trained += sum(sum(row.mask) for row in outcome.rows)
            yield from outcome.rows
        counts.skipped, counts.trained_tokens = skips.count, trained
        skips.require_some(counts.rows)

    def _outcomes(self, source: Source, journal: Path) -> Iterator[tuple[str, Transcript | BadRow]]:
        """In the order of the source. Only from the first missing reply on are conversations held back."""
        layouts = Layouts(self.data)

        def converse(place: str, record: Any) -> Dialogue:
            item = layouts.parse(record)
            del record
            return (yield from dialogue(item, place, self.tokenizer, self.data.max_length, self.writes))

        held: list[tuple[str, Dialogue, Any]] = []
        for number, (place, record) in enumerate(source.records(self.data.max_rows), 1):
            self.progress(f"Reading {source.name}", number, None)
            turns = converse(place, record)
            held.append((place, turns, _step(turns, None)))
            if len(held) == WINDOW or not isinstance(held[0][2], list):
                yield from self._finish(held, journal)
                held = []
        yield from self._finish(held, journal)

    def _finish(self, held: list[tuple[str, Dialogue, Any]], journal: Path) -> Iterator[tuple[str, Any]]:
        states = [state for _, _, state in held]
        while self.writer and (waiting := [index for index, state in enumerate(states) if isinstance(state, list)]):
            replies = self.writer.answer([states[index] for index in waiting], journal)
            for index, reply in zip(waiting, replies, strict=True):
                states[index] = _step(held[index][1], reply)
        return zip((place for place, _, _ in held), states, strict=True)
