"""Says what a source will lose before the target writes any reply, which may take hours."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from blockdraft.console import warn
from blockdraft.data.rows import BadRecord, Reply, counted
from blockdraft.data.sources import Source
from blockdraft.data.tally import Tally
from blockdraft.data.turns import answered
from blockdraft.data.writing.conversations import BLOCK, MAX_THREADS, Feed, Outcome
from blockdraft.data.writing.reply_progress import Progress


def survey(source: Source, feed: Feed, progress: Progress) -> None:
    """Replies that are still to be written count as empty, so what it finds is the least that is lost."""

    def outcome(placed: tuple[str, Any]) -> Outcome:
        try:
            return answered(feed.converse(*placed), lambda prompt: Reply([]))
        except BadRecord as reason:
            return reason

    tally, records, read = Tally(source, quiet=True), feed.records(), 0
    with ThreadPoolExecutor(MAX_THREADS) as threads:
        while block := list(itertools.islice(records, BLOCK)):
            for (place, _), each in zip(block, threads.map(outcome, block), strict=True):
                tally.add(place, each)
            read += len(block)
            progress(f"Checking {source.name}", read, None)
    tally.finish()
    counts = tally.counts
    if counts.skipped:
        skipped = counted(counts.skipped, "record")
        warn(f"{skipped} of {source.name} will be skipped.{tally.long_prompts} The first is {tally.first_skip}")
    if counts.cut:
        dropped = f", and {counted(counts.dropped, 'turn')} dropped there" if counts.dropped else ""
        warn(f"At least {counted(counts.cut, 'record')} of {source.name} will be cut at --max-length{dropped}.")
