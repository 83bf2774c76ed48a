"""Finds the rows of a run of the first release, whose folder has only their hash and the names of their sources."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from blockdraft.data.chunks import Chunk, open_chunks
from blockdraft.data.layouts.reading import read_items
from blockdraft.data.rows import BadRecord, Reply, Row
from blockdraft.data.sources import Source, find_sources, is_local
from blockdraft.data.storage import store
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import answered, dialogue
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings
from blockdraft.settings.schema import take_group

CONFIG = "config.yaml"
MOST_COMBINATIONS = 64


class FirstReleaseRun:
    """Nothing is written to its folder, and no reply is asked for."""

    def __init__(self, path: Path, target: Path, cache: Path) -> None:
        """`target` has the tokenizer. `cache` is searched besides the run's own."""
        self.path, self._target, self._cache = path, target, cache
        self._opened: dict[str | Path, list[Chunk]] = {}

    @property
    def init(self) -> str | None:
        return self._located(name) if (name := self._config.get("init")) else None

    def possible_rows(self) -> Iterator[list[Chunk]]:
        """The likeliest first. Only the run's hash tells which are right, if any are."""
        for places in itertools.islice(itertools.product(*self._places), MOST_COMBINATIONS):
            if places and all(parts := list(map(self._rows_at, places))):
                yield list(itertools.chain.from_iterable(parts))

    def all_rows(self) -> list[Chunk]:
        return [chunk for places in self._places for place in places for chunk in self._rows_at(place)]

    def lost_sources(self) -> list[str]:
        if not self._places:
            return [str(self.path / CONFIG)]
        return [str(places[-1]) for places in self._places if not any(map(self._rows_at, places))]

    @cached_property
    def _config(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load((self.path / CONFIG).read_bytes()))
        except (OSError, yaml.YAMLError, TypeError, ValueError):
            return {}

    @cached_property
    def _data(self) -> DataSettings:
        template = self._config.get("chat_template")
        return take_group(DataSettings, self._config | {"chat_template": template and self._located(template)})

    @cached_property
    def _places(self) -> list[list[str | Path]]:
        """For each source: the folders that were cached under its name, and last the name itself."""
        own = self._config.get("cache_dir")
        caches = dict.fromkeys([Path(self._located(own)) if own else Compute().cache, self._cache])
        folders = [folder for cache in caches for folder in store.folders_of_first_release(cache / "rows")]
        return [[*(path for path, source in folders if source == name), name] for name in self._data.data]

    def _located(self, name: str) -> str:
        """A relative name starts where the run was started, which a relative --out shows."""
        out, here = Path(self._config.get("out") or "/").parts, self.path.resolve()
        if here.parts[-len(out) :] == out and is_local(there := str(Path(*here.parts[: -len(out)], name))):
            return there
        return name

    def _rows_at(self, place: str | Path) -> list[Chunk]:
        """Empty if there are none to be had."""
        if place not in self._opened:
            self._opened[place] = []
            with suppress(UserError, OSError):
                self._opened[place] = self._of_folder(place) if isinstance(place, Path) else self._of_source(place)
        return self._opened[place]

    def _of_folder(self, path: Path) -> list[Chunk]:
        return open_chunks(store.RowFolder(path, "train").files()) or []

    def _of_source(self, name: str) -> list[Chunk]:
        [source] = find_sources(replace(self._data, data=(self._located(name),)))
        if chunks := open_chunks(source.files, self._data.max_rows):
            return chunks
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._cache, ignore_cleanup_errors=True) as temporary:
            folder = store.RowFolder(Path(temporary), "train")
            folder.draft.mkdir()
            folder.write(self._rows_made_of(source))
            return open_chunks(folder.drafts) or []

    def _rows_made_of(self, source: Source) -> Iterator[Row]:
        """One token stands for each missing reply, which leaves the prompts and the conversations as they were."""
        tokenizer = Tokenizer(self._target, self._data)
        for place, item in read_items(source, self._data, tokenizer):
            with suppress(BadRecord):
                if not isinstance(item, BadRecord):
                    turns = dialogue(item, place, tokenizer, self._data.max_length, "missing")
                    yield from answered(turns, lambda prompt: Reply([0])).rows
