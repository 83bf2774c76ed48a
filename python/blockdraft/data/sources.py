"""Finds the files behind each --data."""

import glob
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.console import say
from blockdraft.data.chunks import Chunk
from blockdraft.data.files.containers import SUFFIXES, container_of, records
from blockdraft.data.files.folders import folder_files, matching_files, warn_of_files
from blockdraft.data.keys import key_of_files
from blockdraft.data.layouts import batches
from blockdraft.data.rows import Counts, Item
from blockdraft.data.storage import store
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class Source:
    """All of one --data. `selection` has the kind that gives only a part."""

    name: str
    files: list[Path]

    def records(self, limit: int | None) -> Iterator[tuple[str, Any]]:
        """Each with its file and its place there."""
        every = ((f"{file}, {place}", record) for file in self.files for place, record in records(file))
        return itertools.islice(every, limit)

    def key(self, *, dated: bool = True) -> str:
        return key_of_files(self.files, dated=dated)

    def new_counts(self) -> Counts:
        return Counts(self.name)

    def chosen_items(self, items: Iterator[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
        return items

    def chosen_chunks(self, chunks: list[Chunk]) -> list[Chunk]:
        return chunks

    @property
    def is_left_out(self) -> bool:
        """Whether it is meant to give no row."""
        return False

    def warn_of_unused_files(self, used: Iterable[str]) -> None:
        """`used` names the files that gave a row."""
        unused = set(map(str, self.files)).difference(used)
        warn_of_files("No row comes from", sorted(unused), "there is no record that is both usable and chosen")


def file_of(place: str) -> str:
    """For a place that `Source.records` gave."""
    return place.rpartition(", ")[0]


def _hub_files(name: str, subset: str | None, split: str | None) -> list[Path]:
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # it raises a dozen unrelated kinds
        raise UserError(f"{name} is neither a file, a folder nor a data set that the Hub serves: {error}") from error
    return [Path(each["filename"]) for each in loaded.cache_files]


def _files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return folder_files(path)
    if path.is_file():
        return [path]
    if name and path.exists():
        raise UserError(f"{name} is not a regular file, and data is read more than once. Save it to a file.")
    if matches := sorted(glob.glob(str(path), recursive=True)) if name else []:  # noqa: PTH207 (it may be absolute)
        return matching_files(list(map(Path, matches)))
    hub = _HUB_ID.fullmatch(name)
    if hub and "[" in name:
        raise UserError(f"{name} names a slice of a split. Name the whole split, and limit it with --max-rows.")
    if not hub or container_of(path) in SUFFIXES:
        raise UserError(f"There is no file or folder {name!r}. A Hub data set is named OWNER/NAME[:SUBSET[:SPLIT]].")
    return _hub_files(*hub.groups())


def is_local(name: str) -> bool:
    """Whether it names files on this machine. A Hub data set does not, and may have changed since it was read."""
    path = Path(name).expanduser()
    return path.exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207 (it may be absolute)


def _with_batches_joined(sources: list[Source]) -> list[Source]:
    """Sources that hold only a batch's inputs or only its outputs become one, under the name of the first input."""
    sides = {source.name: batches.sides_of(source.files) for source in sources} if len(sources) > 1 else {}
    inputs, outputs = ([each for each in sources if sides.get(each.name) == {side}] for side in ("input", "output"))
    if not inputs or not outputs:
        return sources
    say(f"Joining the replies in {', '.join(each.name for each in outputs)} to their requests")
    whole = Source(inputs[0].name, list(dict.fromkeys(file for each in inputs + outputs for file in each.files)))
    return [
        whole if each is inputs[0] else each for each in sources if each is inputs[0] or each not in inputs + outputs
    ]


def find_sources(data: DataSettings) -> list[Source]:
    if not data.data:
        raise UserError("Name the data with --data: a file, a folder or a Hub data set.")
    sources = [Source(name, _files(name)) for name in data.data]
    for source in sources:
        if not source.files:
            raise UserError(f"{source.name} holds no data file ({', '.join(SUFFIXES)}).")
        store.require_intact(source.files)
    return _with_batches_joined(sources)
