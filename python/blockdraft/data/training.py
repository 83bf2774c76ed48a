"""The rows that `train` learns from, and the prompts of its --eval-data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from blockdraft.console import say
from blockdraft.data.building import Builder, Output
from blockdraft.data.chunks import Chunk, open_chunks, row_count, token_count
from blockdraft.data.first_release import cache_keys
from blockdraft.data.first_release.eval_prompts import first_release_prompts
from blockdraft.data.keys import changed_settings, key_of, key_of_files
from blockdraft.data.prompts import held_out_prompts
from blockdraft.data.rows import Counts
from blockdraft.data.selection import select_sources
from blockdraft.data.sources import Source, find_sources, is_local
from blockdraft.data.storage import store
from blockdraft.data.storage.rank_rows import received_rows, send_rows
from blockdraft.data.storage.run_rows import Origin, Prompts, RunRows
from blockdraft.data.templates.clock import Clock
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import times_trained
from blockdraft.data.writing.ranks import Ranks
from blockdraft.data.writing.replies import Replies
from blockdraft.data.writing.reply_progress import Progress
from blockdraft.data.writing.writers import Writers
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings

if TYPE_CHECKING:
    from blockdraft._engine import Target


@dataclass
class TrainingRows:
    chunks: list[Chunk]
    sources: list[Counts]
    targets: list["Target"]  # that wrote replies, and are still loaded
    reply_seconds: float = 0  # that those took


class _Part(NamedTuple):
    """The rows of one source."""

    files: list[Path]
    counts: Counts
    chunks: list[Chunk]
    is_in_place: bool = False

    @classmethod
    def stored(cls, files: list[Path], counts: Counts) -> Self:
        return cls(files, counts, open_chunks(files) or [])

    def named_chunks(self) -> Iterator[Chunk]:
        """Messages about a row name what the user gave, and not a file of the cache."""
        if self.is_in_place:
            yield from self.chunks
            return
        first_row = 0
        for chunk in self.chunks:
            yield chunk | {"name": f"the rows made from {self.counts.name}", "first_row": first_row}
            first_row += len(chunk["id_offsets"]) - 1


def training_rows(
    target: Path,
    data: DataSettings,
    replies: ReplySettings,
    compute: Compute,
    progress: Progress,
    run: RunRows | None = None,
    devices: Sequence[str] = (),
    ranks: Ranks | None = None,
    drafter: Path | None = None,
    stage_layers: Mapping[str, Sequence[int]] | None = None,
) -> TrainingRows:
    """Arrow token rows are used in place. Any other source is prepared in the cache, with its missing replies.

    A `run` that resumes takes the rows that it has, and retries no failed request, since it would then hold other
    rows. Replies are written on all `devices` of all `ranks`, and every one of those gets the same rows.
    """
    tokenizer = Tokenizer(target, data, Clock(run.date if run else None))
    writers = Writers(tokenizer, replies, compute, devices, ranks, drafter, stage_layers)
    if ranks and ranks.rank > 0:
        writers.follow()
        parts = list(_parts_of_first_rank(ranks, data, tokenizer, compute))
    else:
        cache = compute.cache / "rows"
        with store.reporting_deletion(cache), closing(Replies(writers, cache, is_cache=True)) as written:
            by_name = dict(_parts(data, written, progress, run))
        parts = [by_name[name] for name in data.data if name in by_name]  # a batch's files are one source
        if ranks and ranks.size > 1:
            counts = {name: None if part.is_in_place else asdict(part.counts) for name, part in by_name.items()}
            ranks.gather([counts.get(name, {}) for name in data.data])
            with store.reporting_deletion(cache):
                for part in (part for part in parts if not part.is_in_place):
                    send_rows(ranks, part.files)
    return TrainingRows(
        [chunk for part in parts for chunk in part.named_chunks()],
        [part.counts for part in parts],
        writers.targets,
        writers.seconds,
    )


def _parts(
    data: DataSettings, written: Replies, progress: Progress, run: RunRows | None
) -> Iterator[tuple[str, _Part]]:
    tokenizer, replies, compute = written.writers.tokenizer, written.writers.settings, written.writers.compute
    share, cache = replies.share_to_regenerate(0), compute.cache / "rows"
    sampling = (replies.max_new_tokens, replies.temperature, replies.top_k, replies.top_p)
    settings = key_of(_settings_key(tokenizer, data), sampling, share, compute.seed)
    kept = {name: own for name in data.data if run and not is_local(name) and (own := run.find(Origin(name, settings)))}
    if kept:
        say(f"Using the rows that the run keeps of {', '.join(kept)}")
    yield from ((name, _Part.stored(*own)) for name, own in kept.items())

    def of_first_release(source: Source, origin: Origin, run: RunRows) -> _Part | None:
        replies_key = written.first_release_keys.under(replies.max_new_tokens)
        if (key := cache_keys.rows_key(source, data, tokenizer, share, replies_key)) and (cache / key).is_dir():
            with store.claim(cache / key, "train") as folder:
                if counts := folder.finished(key):
                    return _taken(
                        folder, replace(counts[0], name=source.name), replace(origin, by_first_release=True), run
                    )
        return None

    others = tuple(name for name in dict.fromkeys(data.data) if name not in kept)
    unprepared: list[tuple[Source, Origin]] = []
    wanted = data if data.selects else replace(data, data=others)  # a selection depends on all the sources
    sources = (
        select_sources(wanted, tokenizer, compute.seed, progress, in_place=not share) if others or not kept else []
    )
    for source in (each for each in sources if each.name not in kept):
        if run:
            run.spare(source.files)
        if not share and (part := _in_place(source, data)):
            source.warn_of_unused_files(chunk["name"] for chunk in part.chunks)
            yield source.name, part
            continue
        origin = Origin(source.name, settings, source.key(dated=False))
        if run and (own := run.find(origin)):
            yield source.name, _Part.stored(*own)
        elif run and run.may_be_by_first_release(origin) and (part := of_first_release(source, origin, run)):
            yield source.name, part
        else:
            unprepared.append((source, origin))
    retries = not (run and run.resumes)
    builder = Builder(tokenizer, data, progress, written, share, compute.seed, retries, times_trained(share))
    yield from _prepared(builder, unprepared, cache, run)


def _prepared(
    builder: Builder, sources: list[tuple[Source, Origin]], cache: Path, run: RunRows | None
) -> Iterator[tuple[str, _Part]]:
    by_key: dict[str, list[tuple[Source, Origin]]] = {}  # two names may stand for the same content
    for source, origin in sources:
        by_key.setdefault(builder.key([source]), []).append((source, origin))
    with ExitStack() as cleanup:
        claims = {key: cleanup.enter_context(ExitStack()) for key in by_key}
        # In one order for every run, so that no two can wait for each other.
        folders = {key: claims[key].enter_context(store.claim(cache / key, "train")) for key in sorted(by_key)}
        outputs = [Output([same[0][0]], folders[key], key) for key, same in by_key.items()]
        for output, [counts] in builder.build(outputs):
            for source, origin in by_key[output.key]:
                yield source.name, _taken(output.folder, replace(counts, name=source.name), origin, run)
            claims[output.key].close()


def _taken(cached: store.RowFolder, counts: Counts, origin: Origin, run: RunRows | None) -> _Part:
    """The cache is checked after it has been read, so the run trains on the same intact rows that it keeps."""
    if run:
        run.add(origin, cached)
    part = _Part.stored(cached.files(), counts)
    if not cached.finished():
        raise UserError(
            f"The cache in {cached.path} was changed or deleted while it was read. Run the same command again."
        )
    return part


def _in_place(source: Source, data: DataSettings) -> _Part | None:
    if not (chunks := open_chunks(source.files, data.max_rows)):
        return None
    chunks = source.chosen_chunks(chunks)
    counts = replace(source.new_counts(), rows=row_count(chunks), tokens=token_count(chunks), trained_tokens=None)
    return _Part(source.files, counts, chunks, is_in_place=True)


def _parts_of_first_rank(ranks: Ranks, data: DataSettings, tokenizer: Tokenizer, compute: Compute) -> Iterator[_Part]:
    if len(all_counts := ranks.gather()[0]) != len(data.data):
        raise UserError("The first process has another number of --data than this one. All must have the same data.")
    selected = (
        select_sources(data, tokenizer, compute.seed, in_place=True) if data.selects and None in all_counts else []
    )
    by_name = {source.name: source for source in selected}
    for name, counts in zip(data.data, all_counts, strict=True):
        if counts == {}:
            continue  # it is part of another source
        if counts:
            with received_rows(ranks, compute.cache) as files:
                yield _Part.stored(files, Counts(**counts))
        elif part := _in_place(by_name.get(name) or find_sources(replace(data, data=(name,)))[0], data):
            yield part
        else:
            raise UserError(f"{name} holds token rows for the first process, and not here. All must see the same data.")


def evaluation_prompts(target: Path, data: DataSettings, limit: int, run: RunRows) -> Prompts:
    """At most `limit` of each source."""
    key = key_of(data.data, limit, _settings_key(Tokenizer(target, data), data))

    def read() -> Prompts:
        prompts_of = first_release_prompts if run.began_in_first_release else held_out_prompts
        return prompts_of(target, data, limit, Clock(run.date))

    files = [file for source in find_sources(data) for file in source.files] if all(map(is_local, data.data)) else []
    return run.prompts(key, key_of_files(files, dated=False) if files else None, read)


def _settings_key(tokenizer: Tokenizer, data: DataSettings) -> str:
    return key_of(tokenizer.key, changed_settings(data))
