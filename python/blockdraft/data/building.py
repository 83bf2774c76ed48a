"""Streams sources through layouts, turns and replies into a folder of token rows."""

import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from blockdraft.console import warn
from blockdraft.data.keys import changed_settings, key_of, number_of
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import BadRecord, Chat, Counts, Item, Row, counted
from blockdraft.data.sources import Source
from blockdraft.data.storage import store
from blockdraft.data.storage.checksums import Stamp, stamp_of
from blockdraft.data.tally import Tally
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Dialogue, Transcript, Writes, dialogue, has_own_reply
from blockdraft.data.writing.conversations import Conversations, Feed, Outcome
from blockdraft.data.writing.replies import Repeats, Replies
from blockdraft.data.writing.reply_progress import Progress
from blockdraft.data.writing.survey import survey
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

# Raise it whenever the same data and settings come to give other rows, so that stored rows are made again.
READERS_VERSION = 4
RECORDS_SEARCHED_FOR_A_REPLY = 10_000
LARGE_SHARE_CUT_OFF = 0.25
# The share is judged this early, because the rest may take days.
REPLIES_BEFORE_A_WARNING = 500
# Conversations whose copies take turns. Neighbouring rows of one conversation would be trained as one tree.
REPEATED_TOGETHER = 16


@dataclass
class Output:
    """A folder, and the sources that it is to hold the rows of."""

    sources: list[Source]
    folder: store.RowFolder
    key: str


@dataclass
class Builder:
    tokenizer: Tokenizer
    data: DataSettings
    progress: Progress
    replies: Replies | None = None
    regenerate_share: float = 0.0
    seed: int = 0  # chooses that share
    retries: bool = True  # whether finished rows are made again for the requests that failed
    rewritten_times: int = 1  # that a conversation is stored if its own replies were written again

    def key(self, sources: list[Source]) -> str:
        """Changes with anything that could change the rows."""
        settings = changed_settings(self.data)
        files = [source.key() for source in sources]
        versions = (store.FORMAT, READERS_VERSION, metadata.version("transformers"))
        writes = self._common_writes or (self.regenerate_share, self.seed, self.rewritten_times)
        return key_of(versions, files, settings, self.tokenizer.key, writes, self.replies and self.replies.key)

    def build(self, outputs: list[Output]) -> Iterator[tuple[Output, list[Counts]]]:
        """Each as it is finished. They are one stream, so the writers stay busy from one source to the next."""
        if self.replies and outputs:
            journal = self.replies.journal_path
            self.tokenizer.clock.keep_in(journal.with_name(f".{journal.name}.date"))
        unfinished, feeds = [], []
        for output in outputs:
            if flag := self.replies and self.replies.writers.settings.flag_about_own_replies:
                for source in output.sources:
                    self._warn_if_only_prompts(source, flag)
            if (counts := output.folder.finished(output.key)) and not (
                self.retries and any(each.failed for each in counts)
            ):
                counts = [replace(each, name=source.name) for each, source in zip(counts, output.sources, strict=True)]
                for each in filter(_is_often_cut_off, counts):
                    _warn_of_cut_off(each, is_final=True)
                _warn_of_skipped(output.folder, counts)
                yield output, counts
            else:
                repeats = Repeats()
                feeds += [self._feed(source, repeats) for source in output.sources]
                unfinished.append((output, {file: stamp_of(file) for each in output.sources for file in each.files}))
        sources = [source for output, _ in unfinished for source in output.sources]

        def survey_from(first: int) -> None:
            for source, feed in zip(sources[first:], feeds[first:], strict=True):
                survey(source, feed, self.progress)

        with closing(Conversations(feeds, self.replies, self.progress, survey_from)) as conversations:
            for output, stamps in unfinished:
                yield output, self._fill(output, conversations, stamps)

    def _fill(self, output: Output, conversations: Conversations, stamps: dict[Path, Stamp | None]) -> list[Counts]:
        counts, folder = [source.new_counts() for source in output.sources], output.folder
        with (folder.draft / store.SKIPPED).open("w") as log:
            pairs = zip(output.sources, counts, strict=True)
            rows = (_rows(conversations.of_next_feed(), Tally(source, each, log)) for source, each in pairs)
            folder.write(itertools.chain.from_iterable(rows))
        changed = [str(file) for file, stamp in stamps.items() if stamp_of(file) != stamp]
        if changed or self.key(output.sources) != output.key:
            raise UserError(
                f"{changed[0] if changed else 'The data'} changed while it was read, so its rows were not stored. "
                "Run the same command when it is complete. Any replies that were written are kept."
            )
        folder.commit(output.key, counts)
        _warn_of_skipped(folder, counts)
        return counts

    def _feed(self, source: Source, repeats: Repeats) -> Feed:
        def converse(place: str, item: Item) -> Dialogue:
            if isinstance(item, BadRecord):
                raise item
            writes = self._writes(item)
            transcript = yield from dialogue(item, place, self.tokenizer, self.data.max_length, writes)
            if self.rewritten_times > 1 and writes == "all" and has_own_reply(item, self.tokenizer):
                transcript.times = self.rewritten_times
            return transcript

        return Feed(source.name, lambda: read_items(source, self.data, self.tokenizer), converse, repeats)

    def _warn_if_only_prompts(self, source: Source, flag: str) -> None:
        """Before any reply is written, which may take hours."""
        prompts = 0
        for _, item in itertools.islice(read_items(source, self.data, self.tokenizer), RECORDS_SEARCHED_FOR_A_REPLY):
            with suppress(BadRecord):  # reported when the rows are made
                if not isinstance(item, BadRecord):
                    if has_own_reply(item, self.tokenizer):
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
        if not self.replies:
            return "none"
        return "missing" if self.regenerate_share == 0 else "all" if self.regenerate_share == 1 else None

    def _writes(self, item: Chat | Row) -> Writes:
        """Each conversation has one draw, from its content, so a larger share contains every smaller one."""
        if common := self._common_writes:
            return common
        draw = number_of(self.seed, item.messages if isinstance(item, Chat) else item.ids) / 2**63
        return "all" if draw < self.regenerate_share else "missing"


def _rows(outcomes: Iterator[tuple[str, Outcome]], tally: Tally) -> Iterator[Row]:
    counts, has_warned = tally.counts, False
    repeated: list[Transcript] = []
    for place, outcome in outcomes:
        tally.add(place, outcome)
        if not has_warned and counts.written >= REPLIES_BEFORE_A_WARNING and (has_warned := _is_often_cut_off(counts)):
            _warn_of_cut_off(counts, is_final=False)
        if isinstance(outcome, BadRecord):
            continue
        yield from outcome.rows
        repeated += [outcome] if outcome.times > 1 else []
        if len(repeated) == REPEATED_TOGETHER:
            yield from _copies(repeated)
            repeated = []
    yield from _copies(repeated)
    tally.finish()
    if not has_warned and _is_often_cut_off(counts):
        _warn_of_cut_off(counts, is_final=True)


def _copies(transcripts: list[Transcript]) -> Iterator[Row]:
    for _ in range(transcripts[0].times - 1 if transcripts else 0):
        yield from (row for transcript in transcripts for row in transcript.rows)


def _is_often_cut_off(counts: Counts) -> bool:
    return counts.cut_off > LARGE_SHARE_CUT_OFF * counts.written


def _warn_of_cut_off(counts: Counts, is_final: bool) -> None:
    which = "" if is_final else "the first "
    warn(
        f"{counts.cut_off:,} of {which}{counts.written:,} replies to {counts.name} were cut off, so the drafter will "
        "see little of how replies end. Raise --max-new-tokens: the replies that have ended are kept."
    )


def _warn_of_skipped(folder: store.RowFolder, counts: list[Counts]) -> None:
    if skipped := sum(each.skipped for each in counts):
        warn(f"Skipped {counted(skipped, 'row')} in all. {folder.path / store.SKIPPED} has each with its reason.")
    if failed := sum(each.failed for each in counts):
        if folder.command == "train":
            warn(f"No reply came for {failed:,} of those. This run does without them, and a new one retries.")
        else:
            warn(f"No reply came for {failed:,} of those. Run the same command again to retry them.")
