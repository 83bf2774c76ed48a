"""How many tokens the data will come to and how many replies it lacks, from a sample, within seconds."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyarrow import parquet

from blockdraft.data.chunks import count_records, open_chunks
from blockdraft.data.files import containers
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import BadRecord, Reply, Row
from blockdraft.data.sources import Source
from blockdraft.data.tally import Tally
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import Writes, answered, dialogue, has_own_reply, times_trained
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

SAMPLED_RECORDS = 1000
SAMPLED_TOKENS = 500_000
COUNTED_BYTES = 8 << 20


class RowSizes(NamedTuple):
    rows: NDArray[np.int64]  # of each: its tokens, those trained, and those that the row before has too
    times: float = 1  # how many rows of the data each stands for


@dataclass
class DataEstimate:
    records: float = 0
    tokens: float = 0  # with the replies that are still to be written
    copied_tokens: float = 0  # of those, the ones that are not used where they lie
    replies: float = 0
    prompt_tokens: float = 0  # of those replies
    longest_row: int = 0  # among those looked at
    is_counted: bool = True  # and not scaled up from a sample
    sizes: list[RowSizes] = field(default_factory=list)

    def add(self, other: "DataEstimate", times: float) -> None:
        for name in ("records", "tokens", "copied_tokens", "replies", "prompt_tokens"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.longest_row = max(self.longest_row, other.longest_row if times else 0)
        self.sizes += [RowSizes(each.rows, times * each.times) for each in other.sizes]
        self.is_counted = self.is_counted and other.is_counted and times == 1


def estimate_data(
    sources: list[Source], data: DataSettings, tokenizer: Tokenizer, share: float, reply_tokens: int
) -> DataEstimate:
    """`share` of the data's own replies are written again. It fails as `train` would on a source with no usable row."""
    word = tokenizer.encode(" the")[-1:] if tokenizer.exists else [0]
    reply = Reply(word * reply_tokens)
    parts = [_estimate_source(source, data, tokenizer, share, reply) for source in sources]
    total = DataEstimate()
    for part, times in zip(parts, _selected_shares([each.records for each in parts], data), strict=True):
        total.add(part, times)
    return total


def _selected_shares(records: list[float], data: DataSettings) -> list[float]:
    """What --mix and --sample take of each source. --dedupe needs a pass over all the data, and is left out."""
    weights: list[float] = list(map(float, data.weights)) if data.mix else records
    most = min(count / weight for count, weight in zip(records, weights, strict=True) if weight)
    scale = min(most, data.sample / sum(weights)) if data.sample else most
    return [scale * weight / count for count, weight in zip(records, weights, strict=True)]


def _estimate_source(
    source: Source, data: DataSettings, tokenizer: Tokenizer, share: float, reply: Reply
) -> DataEstimate:
    sample, tally = DataEstimate(), Tally(source, quiet=True)
    has_anchor = is_whole = False
    with_own_replies = 0

    def reply_to(prompt: list[int]) -> Reply:
        sample.replies += 1
        sample.prompt_tokens += len(prompt)
        return reply

    for place, item in read_items(
        source, replace(data, max_rows=min(data.max_rows or SAMPLED_RECORDS, SAMPLED_RECORDS)), tokenizer
    ):
        sample.records += 1
        try:
            if isinstance(item, BadRecord):
                raise item
            # Every so many conversations are written again, in place of the draw that a run makes.
            before, with_own_replies = with_own_replies, with_own_replies + has_own_reply(item, tokenizer)
            writes: Writes = "all" if int(with_own_replies * share) > int(before * share) else "missing"
            transcript = answered(dialogue(item, place, tokenizer, data.max_length, writes), reply_to)
        except BadRecord as reason:
            tally.skip(place, reason)
            continue
        transcript.times = times_trained(share) if writes == "all" else 1
        tally.add(place, transcript)
        sample.longest_row = max(sample.longest_row, *(len(row.ids) for row in transcript.rows))
        sample.sizes.append(_sizes_of(transcript.rows)._replace(times=transcript.times))
        has_anchor |= any(b"\1\1" in bytes(row.mask) for row in transcript.rows)
        if tally.counts.tokens > SAMPLED_TOKENS:
            break
    else:
        is_whole = sample.records < SAMPLED_RECORDS or data.max_rows == SAMPLED_RECORDS
    tally.finish()
    if is_whole and not has_anchor:
        raise UserError(f"{source.name} has no trainable token: no row has two trained tokens one after the other.")

    if not share and (chunks := open_chunks(source.files, data.max_rows)):
        lengths = np.concatenate([np.diff(chunk["id_offsets"]) for chunk in chunks]).clip(max=data.max_length)
        seen = np.concatenate([each.rows for each in sample.sizes]).sum(0)  # the first rows' shares hold for all
        sizes = RowSizes(np.stack([lengths, lengths * seen[1] // seen[0], np.zeros_like(lengths)], axis=1))
        return DataEstimate(len(lengths), int(lengths.sum()), longest_row=int(lengths.max()), sizes=[sizes])
    sample.tokens = sample.copied_tokens = tally.counts.tokens
    records = sample.records if is_whole else _record_count(source.files)
    estimate = DataEstimate()
    estimate.add(sample, min(records, data.max_rows or records) / sample.records)
    return estimate


def _sizes_of(turns: list[Row]) -> RowSizes:
    shared = [0, *(sum(takewhile(bool, map(eq, one.ids, other.ids))) for one, other in pairwise(turns))]
    return RowSizes(np.array([(len(row.ids), sum(row.mask), each) for row, each in zip(turns, shared, strict=True)]))


def _record_count(files: list[Path]) -> float:
    """Files of one format are taken to have as many records in each byte as the largest of them."""
    by_format: dict[tuple[str, str], list[Path]] = {}
    for path in files:
        by_format.setdefault((containers.container_of(path), path.suffix), []).append(path)
    total = 0.0
    for alike in by_format.values():
        sizes = {path: path.stat().st_size for path in alike}
        largest = max(sizes, key=sizes.__getitem__)
        total += _records_in(largest) * sum(sizes.values()) / max(sizes[largest], 1)
    return total


def _records_in(path: Path) -> float:
    """A table states their number. Of a large text file only the start is read, compressed or not."""
    with containers.reading(path):
        if path.suffix.lower() == ".parquet":
            return float(parquet.read_metadata(path).num_rows)
        if path.suffix.lower() in containers.ARROW_SUFFIXES:
            return count_records([path])
    size, count = path.stat().st_size, 0
    with tempfile.TemporaryDirectory() as folder, path.open("rb") as file:
        start = Path(folder, path.name)
        kept = start.write_bytes(
            file.read(COUNTED_BYTES if containers.container_of(path) == path.suffix.lower() else COUNTED_BYTES // 4)
        )
        with suppress(UserError):  # the copy ends in the middle of a record
            for _ in containers.records(start):
                count += 1
    return count * size / max(kept, 1)
