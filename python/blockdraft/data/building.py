"""Streams sources through layouts, turns and replies into a folder of token rows."""

import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

from blockdraft.console import warn
from blockdraft.data import store
from blockdraft.data.checksums import stamp_of
from blockdraft.data.keys import changed_settings, key_of, key_of_files, number_of
from blockdraft.data.layouts import Layouts
from blockdraft.data.replies import Progress, ReplyWriter
from blockdraft.data.rows import BadRecord, Chat, Counts, NoReply, Reply, Row, counted
from blockdraft.data.sources import Source, file_of
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Dialogue, Transcript, Writes, dialogue, has_own_reply
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

# Raise it whenever the same data and settings come to give other rows, so that stored rows are made again.
READERS_VERSION = 2
# Conversations advance together, so that the target gets a full batch of prompts for each turn.
WINDOW = 8192
# Tokenising, which is most of the work, runs outside the GIL. Threads share a block of records at a time.
BLOCK = 256
MAX_THREADS = 8
REASONS_SHOWN = 10
RECORDS_SEARCHED_FOR_A_REPLY = 10_000


class Skips:
    """Reports the bad records of one source: the first of each reason as a warning, and all of them in `log`."""

    def __init__(self, source: Source, log: TextIO | None = None) -> None:
        self._source, self._log, self._first = source, log, ""
        self._shown: set[str] = set()
        self._used_files: set[str] = set()
        self.count = 0

    def keep(self, place: str) -> None:
        self._used_files.add(file_of(place))

    def add(self, place: str, reason: BadRecord) -> None:
        self.count += 1
        self._first = self._first or f"{place}: {reason}."
        if len(self._shown) < REASONS_SHOWN and str(reason) not in self._shown:
            self._shown.add(str(reason))
            warn(f"skipped {place}: {reason}")
        if self._log:
            self._log.write(json.dumps({"place": place, "reason": str(reason)}) + "\n")

    def require_some(self, kept: int) -> None:
        if not kept and not self.count:
            raise UserError(f"{self._source.name} holds no rows.")
        if not kept:
            raise UserError(f"No row of {self._source.name} can be used ({self.count:,} skipped). {self._first}")
        self._source.warn_of_unused_files(self._used_files)


@dataclass
class _Conversation:
    """It has a prompt while it waits for a reply, and in the end an outcome."""

    place: str
    turns: Dialogue
    prompt: list[int] = field(default_factory=list)
    outcome: Transcript | BadRecord = field(init=False)

    def advance(self, reply: Reply | BadRecord | None = None) -> None:
        self.prompt = []
        if isinstance(reply, BadRecord):
            self.outcome = reply
            return
        try:
            self.prompt = next(self.turns) if reply is None else self.turns.send(reply)
        except StopIteration as end:
            self.outcome = end.value
        except BadRecord as reason:
            self.outcome = reason


@dataclass
class Builder:
    tokenizer: Tokenizer
    data: DataSettings
    progress: Progress
    writer: ReplyWriter | None = None
    regenerate_share: float = 0.0
    seed: int = 0  # chooses that share
    retries: bool = True  # whether finished rows are made again for the requests that failed

    def key(self, sources: list[Source]) -> str:
        """Changes with anything that could change the rows."""
        settings = changed_settings(self.data)
        files = [key_of_files(source.files) for source in sources]
        versions = (store.FORMAT, READERS_VERSION, metadata.version("transformers"))
        writes = self._common_writes or (self.regenerate_share, self.seed)
        return key_of(versions, files, settings, self.tokenizer.key, writes, self.writer and self.writer.key)

    def build(self, sources: list[Source], folder: store.RowFolder, key: str, journal: Path) -> list[Counts]:
        if self.writer:
            self.tokenizer.clock.keep_in(journal.with_name(f".{journal.name}.date"))
        if flag := self.writer and self.writer.flag_about_own_replies:
            for source in sources:
                self._warn_if_only_prompts(source, flag)
        if (counts := folder.finished(key)) and not (self.retries and any(each.failed for each in counts)):
            counts = [replace(each, name=source.name) for each, source in zip(counts, sources, strict=True)]
        else:
            counts = [Counts(source.name) for source in sources]
            stamps = {file: stamp_of(file) for source in sources for file in source.files}
            with (folder.draft / store.SKIPPED).open("w") as log:
                rows = (self._rows(*each, journal, log) for each in zip(sources, counts, strict=True))
                folder.write(itertools.chain.from_iterable(rows))
            changed = [str(file) for file, stamp in stamps.items() if stamp_of(file) != stamp]
            if changed or self.key(sources) != key:
                raise UserError(
                    f"{changed[0] if changed else 'The data'} changed while it was read, so its rows were not stored. "
                    "Run the same command when it is complete. Any replies that were written are kept."
                )
            folder.commit(key, counts)
        if skipped := sum(each.skipped for each in counts):
            warn(f"Skipped {counted(skipped, 'row')} in all. {folder.path / store.SKIPPED} has each with its reason.")
        if failed := sum(each.failed for each in counts):
            if folder.command == "train":
                warn(f"The server failed on {failed:,} of those. This run does without them, and a new one retries.")
            else:
                warn(f"The server failed on {failed:,} of those. Run the same command again to retry them.")
        return counts

    def _warn_if_only_prompts(self, source: Source, flag: str) -> None:
        """Before any reply is written, which may take hours."""
        layouts, prompts = Layouts(self.data), 0
        limit = min(self.data.max_rows or RECORDS_SEARCHED_FOR_A_REPLY, RECORDS_SEARCHED_FOR_A_REPLY)
        for _, record in source.records(limit):
            with suppress(BadRecord):  # reported when the rows are made
                if has_own_reply(layouts.parse(record), self.tokenizer):
                    return
                prompts += 1
        if prompts:
            warn(
                f"{flag} has no effect on {source.name}: it has no replies of its own in the "
                f"{counted(prompts, 'record')} looked at, so the target writes them all. "
                "If a column holds replies, name it, as in --reply-column answer."
            )

    @property
    def _common_writes(self) -> Writes | None:
        """None if conversations differ in it."""
        if not self.writer:
            return "none"
        return "missing" if self.regenerate_share == 0 else "all" if self.regenerate_share == 1 else None

    def _writes(self, item: Chat | Row) -> Writes:
        """Each conversation has one draw, from its content, so a larger share contains every smaller one."""
        if common := self._common_writes:
            return common
        draw = number_of(self.seed, item.messages if isinstance(item, Chat) else item.ids) / 2**63
        return "all" if draw < self.regenerate_share else "missing"

    def _rows(self, source: Source, counts: Counts, journal: Path, log: TextIO) -> Iterator[Row]:
        skips, trained = Skips(source, log), 0
        for place, outcome in self._outcomes(source, journal):
            if isinstance(outcome, BadRecord):
                skips.add(place, outcome)
                counts.failed += isinstance(outcome, NoReply)
                continue
            skips.keep(place)
            counts.cut += outcome.cut
            counts.written += len(outcome.written)
            counts.kept += outcome.kept
            counts.cut_off += sum(reply.cut_off for reply in outcome.written)
            counts.rows += len(outcome.rows)
            counts.tokens += sum(len(row.ids) for row in outcome.rows)
            trained += sum(sum(row.mask) for row in outcome.rows)
            yield from outcome.rows
        counts.skipped, counts.trained_tokens = skips.count, trained
        skips.require_some(counts.rows)

    def _outcomes(self, source: Source, journal: Path) -> Iterator[tuple[str, Transcript | BadRecord]]:
        """In the order of the source. Only from the first missing reply on are conversations held back."""
        layouts, records, read = Layouts(self.data), source.records(self.data.max_rows), 0

        def converse(place: str, record: Any) -> Dialogue:
            item = layouts.parse(record)
            return (yield from dialogue(item, place, self.tokenizer, self.data.max_length, self._writes(item)))

        held: list[_Conversation] = []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:
            while block := [_Conversation(each[0], converse(*each)) for each in itertools.islice(records, BLOCK)]:
                list(threads.map(_Conversation.advance, block))
                held, read = held + block, read + len(block)
                self.progress(f"Reading {source.name}", read, None)
                if len(held) >= WINDOW or not any(each.prompt for each in held):
                    yield from self._finish(held, journal, threads)
                    held = []
            yield from self._finish(held, journal, threads)

    def _finish(
        self, held: list[_Conversation], journal: Path, threads: ThreadPoolExecutor
    ) -> Iterator[tuple[str, Transcript | BadRecord]]:
        while self.writer and (waiting := [each for each in held if each.prompt]):
            replies = self.writer.answer([each.prompt for each in waiting], journal)
            list(threads.map(_Conversation.advance, waiting, replies))
        return ((each.place, each.outcome) for each in held)
