"""The rows that `train` learns from, and the prompts of its --eval-data."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from blockdraft.console import say
from blockdraft.data import first_release, store
from blockdraft.data.building import Builder
from blockdraft.data.chunks import Chunk, are_mapped, map_chunks, token_count
from blockdraft.data.clock import Clock
from blockdraft.data.keys import changed_settings, key_of, key_of_files
from blockdraft.data.prompts import read_prompts
from blockdraft.data.replies import Progress, ReplyWriter
from blockdraft.data.rows import Counts
from blockdraft.data.run_rows import Origin, Prompts, RunRows
from blockdraft.data.sources import Source, find_sources, is_local
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import Compute, DataSettings, ReplySettings


@dataclass
class TrainingRows:
    chunks: list[Chunk] = field(default_factory=list)
    sources: list[Counts] = field(default_factory=list)
    mapped: list[Path] = field(default_factory=list)

    def add(self, files: list[Path], counts: Counts, chunks: list[Chunk] | None = None) -> None:
        self.chunks += chunks or map_chunks(files) or []
        self.sources.append(counts)
        self.mapped += files if are_mapped(files) else []


def training_rows(
    target: Path,
    data: DataSettings,
    replies: ReplySettings,
    compute: Compute,
    progress: Progress,
    run: RunRows | None = None,
    *,
    leads: bool = True,
) -> TrainingRows:
    """Arrow token rows are used in place. Any other source is prepared in the cache, with its missing replies.

    A `run` that resumes takes the rows that it has. Failed requests are retried only by the process that `leads` a
    new run, since any other would then hold other rows than the run does.
    """
    tokenizer = Tokenizer(target, data, Clock(run.date if run else None))
    share, result = replies.share_to_regenerate(0), TrainingRows()
    sampling = (replies.max_new_tokens, replies.temperature, replies.top_k, replies.top_p)
    settings = key_of(_settings_key(tokenizer, data), sampling, share, compute.seed)
    kept = {name: own for name in data.data if run and not is_local(name) and (own := run.find(Origin(name, settings)))}
    others = tuple(name for name in data.data if name not in kept)
    found = {each.name: each for each in find_sources(replace(data, data=others))} if others or not kept else {}

    def add(source: Source) -> None:
        if not share and (chunks := map_chunks(source.files, data.max_rows)):
            source.warn_of_unused_files(chunk["name"] for chunk in chunks)
            rows = sum(len(chunk["id_offsets"]) - 1 for chunk in chunks)
            return result.add(source.files, Counts(source.name, rows, token_count(chunks), trained_tokens=None), chunks)
        origin = Origin(source.name, settings, key_of_files(source.files, dated=False))
        if run and (own := run.find(origin)):
            return result.add(*own)
        cache = compute.cache / "rows"
        if run and run.may_be_by_first_release(origin):
            old_key = first_release.rows_key(source, data, tokenizer, share, writer.key)
            if old_key and (cache / old_key).is_dir():
                with store.claim(cache / old_key, "train") as folder:
                    if old := folder.finished(old_key):
                        run.add(replace(origin, by_first_release=True), folder)
                        return result.add(folder.files(), replace(old[0], name=source.name))
        key = builder.key([source])
        with store.claim(cache / key, "train") as folder:
            [counts] = builder.build([source], folder, key, cache / f"{writer.key}.journal")
            if run:
                run.add(origin, folder)
            return result.add(folder.files(), counts)

    with closing(ReplyWriter(tokenizer, replies, compute, progress)) as writer:
        retries = leads and not (run and run.resumes)
        builder = Builder(tokenizer, data, progress, writer, share, compute.seed, retries)
        for name in data.data:
            if name in kept:
                result.add(*kept[name])
            else:
                add(found[name])
    if kept and leads:
        say(f"Using the rows that the run keeps of {', '.join(kept)}")
    return result


def evaluation_prompts(target: Path, data: DataSettings, limit: int, run: RunRows) -> Prompts:
    """At most `limit` of each source."""
    key = key_of(data.data, limit, _settings_key(Tokenizer(target, data), data))
    return run.prompts(
        key,
        lambda: [prompt.tokens for prompt in read_prompts(target, data, limit, Clock(run.date))],
        is_local=all(map(is_local, data.data)),
    )


def _settings_key(tokenizer: Tokenizer, data: DataSettings) -> str:
    return key_of(tokenizer.key, changed_settings(data))
