"""The rows that `train` learns from."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from blockdraft.data import store
from blockdraft.data.building import Builder
from blockdraft.data.chunks import Chunk, are_mapped, map_chunks, token_count
from blockdraft.data.replies import Progress, ReplyWriter
from blockdraft.data.rows import Counts
from blockdraft.data.sources import find_sources
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import Compute, DataSettings, ReplySettings


@dataclass
class TrainingRows:
    chunks: list[Chunk]
    sources: list[Counts]
    mapped: list[Path] = field(default_factory=list)


def training_rows(
    target: Path, data: DataSettings, replies: ReplySettings, compute: Compute, progress: Progress
) -> TrainingRows:
    """Arrow token rows are used in place. Any other source is prepared in the cache, with its missing replies."""
    tokenizer = Tokenizer(target, data)
    result = TrainingRows([], [])
    with closing(ReplyWriter(tokenizer, replies, compute, progress)) as writer:
        builder = Builder(tokenizer, data, progress, writer, replies.share_to_regenerate(0), compute.seed)
        for source in find_sources(data):
            if not builder.regenerate_share and (chunks := map_chunks(source.files, data.max_rows)):
                rows = sum(len(chunk["id_offsets"]) - 1 for chunk in chunks)
                counts = Counts(source.name, rows, token_count(chunks), trained_tokens=None)
                result.mapped += source.files if are_mapped(source.files) else []
            else:
                key, cache = builder.key([source]), compute.cache / "rows"
                with store.claim(cache / key, "train") as folder:
                    [counts] = builder.build([source], folder, key, cache / f"{writer.key}.journal")
                    chunks = map_chunks(folder.files())
                    result.mapped += folder.files() if are_mapped(folder.files()) else []
            result.chunks += chunks or []
            result.sources.append(counts)
    return result
