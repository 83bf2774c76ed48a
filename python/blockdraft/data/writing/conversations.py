"""Takes many conversations through their turns at once, so that the writers never run short of prompts."""

import itertools
import os
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from blockdraft.data.rows import BadRecord, Reply
from blockdraft.data.turns import Dialogue, Transcript
from blockdraft.data.writing.replies import Asker, Repeats, Replies
from blockdraft.data.writing.reply_progress import Progress, ReplyProgress

# Tokenising, which is most of the work, runs outside the GIL. Threads share a block of records at a time.
BLOCK = 256
MAX_THREADS = 8
# For each writer. Reading stops while this many prompts wait, or while the conversations in memory take this much.
PROMPTS_AHEAD = 512
BYTES_AHEAD = 512 << 20
# About what Python takes for them.
CONVERSATION_BYTES, TOKEN_BYTES = 1024, 48
SECONDS_OF_WAITING = 0.05

Outcome = Transcript | BadRecord


class Feed(NamedTuple):
    """One source."""

    name: str
    records: Callable[[], Iterator[tuple[str, Any]]]  # each with its place
    converse: Callable[[str, Any], Dialogue]
    repeats: Repeats


@dataclass(eq=False, kw_only=True)
class _Conversation(Asker):
    """It has a prompt while it waits for a reply, and in the end an outcome."""

    place: str
    turns: Dialogue
    prompt: list[int] = field(default_factory=list)
    size: int = CONVERSATION_BYTES
    _outcome: Outcome | bytes = b""

    def advance(self, reply: Reply | BadRecord | None, *, compress: bool) -> None:
        """With `compress`, an outcome takes little memory while it waits for those before it."""
        self.prompt = []
        try:
            if isinstance(reply, BadRecord):
                self._outcome = reply
            else:
                self.prompt = next(self.turns) if reply is None else self.turns.send(reply)
        except StopIteration as end:
            self._outcome = end.value
        except BadRecord as reason:
            self._outcome = reason.with_traceback(None)  # which would keep the record
        self.size += TOKEN_BYTES * len(self.prompt)
        if compress and isinstance(self._outcome, Transcript):
            self._outcome = zlib.compress(pickle.dumps(self._outcome), level=1)
            self.size = CONVERSATION_BYTES + len(self._outcome)

    @property
    def outcome(self) -> Outcome:
        return pickle.loads(zlib.decompress(self._outcome)) if isinstance(self._outcome, bytes) else self._outcome


class Conversations:
    """Reads ahead only once a reply has to be written, and then also from one feed into the next."""

    def __init__(
        self, feeds: list[Feed], replies: Replies | None, progress: Progress, before_writing: Callable[[int], None]
    ) -> None:
        """`before_writing` is called when a reply first has to be written, with the number of feeds that are done."""
        self._replies, self._progress = replies, progress
        self._before_writing, self._feeds_done = before_writing, 0
        records = (record for feed in feeds for record in feed.records())
        self._meter = replies and ReplyProgress(progress, replies.writers, records)
        self._blocks = self._read(feeds)
        self._held: deque[_Conversation | None] = deque()  # in order, with None after each feed
        self._bytes_held = self._finished = 0
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))

    def of_next_feed(self) -> Iterator[tuple[str, Outcome]]:
        """In the order of its records, each with its place."""
        while True:
            self._work()
            for _ in range(BLOCK):  # and no more at once, or the writers would run dry meanwhile
                if not self._has_outcome:
                    break
                if not (first := self._held.popleft()):
                    self._feeds_done += 1
                    return
                self._bytes_held -= first.size
                if self._meter:
                    self._meter.note(first.tokens_written)
                yield first.place, first.outcome

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @property
    def _is_writing(self) -> bool:
        return bool(self._replies and self._replies.has_begun)

    @property
    def _has_outcome(self) -> bool:
        return bool(self._held) and not (self._held[0] and self._held[0].prompt)

    @property
    def _wants_records(self) -> bool:
        if not self._held or not self._replies or not self._is_writing:
            return not self._held
        writers = len(self._replies.writers.all)
        return self._replies.waiting < PROMPTS_AHEAD * writers and self._bytes_held < BYTES_AHEAD * writers

    def _read(self, feeds: list[Feed]) -> Iterator[list[_Conversation]]:
        """An empty block ends a feed."""
        positions = itertools.count()
        for feed in feeds:
            records, read = feed.records(), 0
            while block := list(itertools.islice(records, BLOCK)):
                yield [
                    _Conversation(next(positions), feed.repeats, place=place, turns=feed.converse(place, record))
                    for place, record in block
                ]
                read += len(block)
                if not self._is_writing:
                    self._progress(f"Reading {feed.name}", read, None)
            yield []
        if self._meter:
            self._meter.total = next(positions)

    def _work(self) -> None:
        block = next(self._blocks, None) if self._wants_records else None
        if block is not None:
            self._held += block or [None]
            self._bytes_held += sum(each.size for each in block)
            self._advance([(each, None) for each in block])
        if self._replies and self._meter and self._is_writing:
            is_idle = block is None and not self._has_outcome
            self._advance(self._replies.collect(SECONDS_OF_WAITING if is_idle else 0))
            if is_idle:
                self._meter.count_more()
            self._meter.show(self._finished)

    def _advance(self, answered: list[tuple[Any, Any]]) -> None:
        """Takes each conversation on from its reply, through any that the journal has, to one that must be written."""
        while answered:
            conversations, replies = zip(*answered, strict=True)
            was_writing = self._is_writing
            self._bytes_held -= sum(each.size for each in conversations)
            list(self._threads.map(partial(_Conversation.advance, compress=was_writing), conversations, replies))
            self._bytes_held += sum(each.size for each in conversations)
            asking = [each for each in conversations if each.prompt]
            self._finished += len(conversations) - len(asking)
            if not self._replies:
                return
            answered = [(each, reply) for each in asking if (reply := self._replies.ask(each, each.prompt))]
            if self._is_writing and not was_writing:
                self._before_writing(self._feeds_done)
            self._replies.send()
