"""How often each token occurs in some data. Of huge data only a sample is read."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from blockdraft.console import warn
from blockdraft.data.chunks import Chunk, open_chunks, token_count
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import BadRecord
from blockdraft.data.sources import Source, find_sources
from blockdraft.data.storage.stored_arrays import Values, prefetch
from blockdraft.data.tally import Tally
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import dialogue
from blockdraft.settings import DataSettings

# Data of up to this many tokens is read whole.
MOST_TOKENS = 1 << 26
PIECE_TOKENS = 1 << 16


class Occurrences:
    def __init__(self, vocabulary: int) -> None:
        self.counts = np.zeros(vocabulary, np.int64)
        self.scanned = 0

    def add(self, tokens: ArrayLike) -> None:
        """Ids outside the vocabulary are left for the engine to refuse."""
        ids = np.asarray(tokens).astype(np.int64)
        np.add.at(self.counts, ids[(ids >= 0) & (ids < len(self.counts))], 1)
        self.scanned += len(ids)

    def add_chunks(self, chunks: list[Chunk]) -> None:
        """Files share the limit equally, so that a small one beside a huge one is still read whole."""
        files: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            files[chunk["name"]].append(chunk)
        end = self.scanned + MOST_TOKENS
        for done, file in enumerate(sorted(files.values(), key=token_count)):
            pieces = _pieces(file, (end - self.scanned) // (len(files) - done))
            for piece in pieces:
                prefetch(piece)
            for piece in pieces:
                self.add(piece)


def _pieces(chunks: list[Chunk], limit: int) -> list[Values]:
    """Slices of all the tokens, or of about `limit` that are evenly spread."""
    spans = [chunk["ids"][chunk["id_offsets"][0] : chunk["id_offsets"][-1]] for chunk in chunks]
    starts = [(span, start) for span in spans for start in range(0, len(span), PIECE_TOKENS)]
    total = sum(map(len, spans))
    count = len(starts) if total <= limit else max(1, len(starts) * limit // total)
    chosen = (starts[index * len(starts) // count] for index in range(count if starts else 0))
    return [span[start : start + PIECE_TOKENS] for span, start in chosen]


def occurrences_in(data: DataSettings, tokenizer: Tokenizer) -> Occurrences:
    """For data of any kind. Each source has the limit to itself, and text is read from its start."""
    if data.selects:
        warn("The mask token is looked for in all the data, whatever --mix, --sample and --dedupe would take.")
    seen = Occurrences(tokenizer.vocabulary_size)
    for source in find_sources(data):
        if chunks := open_chunks(source.files, data.max_rows):
            seen.add_chunks(chunks)
            continue
        end = seen.scanned + MOST_TOKENS
        for tokens in _tokenised(source, data, tokenizer):
            seen.add(tokens)
            if seen.scanned >= end:
                break
    return seen


def _tokenised(source: Source, data: DataSettings, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each conversation up to its first missing reply."""
    tally = Tally(source)
    for place, item in read_items(source, data, tokenizer):
        try:
            if isinstance(item, BadRecord):
                raise item
            rows = [next(dialogue(item, place, tokenizer, data.max_length, "missing"))]
        except StopIteration as end:
            rows = [row.ids for row in end.value.rows]
        except BadRecord as reason:
            tally.skip(place, reason)
            continue
        tally.keep(place, [])
        yield from rows
    tally.finish()
