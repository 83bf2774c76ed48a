"""Finds the files behind each --data."""

import glob
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.console import say
from blockdraft.data import store
from blockdraft.data.containers import SUFFIXES, container_of, records
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
_NOT_DATA = re.compile(r"(readme|license|licence|requirements|dataset_infos?)\b", re.IGNORECASE)
_OTHER_SPLITS = {"test", "validation", "valid", "val", "dev", "eval", "held", "heldout"}


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]

    def records(self, limit: int | None) -> Iterator[tuple[str, Any]]:
        """Each with its file and its place there."""
        every = ((f"{file}, {place}", record) for file in self.files for place, record in records(file))
        return itertools.islice(every, limit)


def _folder_files(folder: Path) -> list[Path]:
    store.require_finished(folder)
    if (folder / "dataset_dict.json").is_file():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} holds several splits and none is called train. Name the folder of one.")
        return _folder_files(folder / "train")
    if (state := folder / "state.json").is_file():
        try:
            files = [folder / each["filename"] for each in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{state} is not what `save_to_disk` writes. Name the data files themselves.") from None
        if missing := [file for file in files if not file.is_file()]:
            raise UserError(f"{missing[0]} is missing, though {state.name} lists it. Copy the folder again.")
        return files
    files = []
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "_")):
            files += _folder_files(path)
        elif container_of(path) in SUFFIXES and not path.name.startswith(".") and not _NOT_DATA.match(path.name):
            files.append(path)
    return [file for file in files if file.suffix != ".pkl"] or files


def _training_split(folder: Path, files: list[Path]) -> list[Path]:
    """A downloaded data set keeps its splits side by side."""
    words = {file: set(re.findall("[a-z]+", str(file).removeprefix(str(folder)).lower())) for file in files}
    others = {file for file in files if words[file] & _OTHER_SPLITS and "train" not in words[file]}
    if not others or not any("train" in each for each in words.values()):
        return files
    say(f"Reading the train split of {folder}, without {min(others).name} and any others of its kind")
    return [file for file in files if file not in others]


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
        return _training_split(path, _folder_files(path))
    if path.is_file():
        return [path]
    if name and path.exists():
        raise UserError(f"{name} is not a regular file, and data is read more than once. Save it to a file.")
    if matches := sorted(glob.glob(str(path), recursive=True)) if name else []:  # noqa: PTH207 (it may be absolute)
        return [file for file in map(Path, matches) if file.is_file()]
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


def find_sources(data: DataSettings) -> list[Source]:
    if not data.data:
        raise UserError("Name the data with --data: a file, a folder or a Hub data set.")
    sources = [Source(name, _files(name)) for name in data.data]
    for source in sources:
        if not source.files:
            raise UserError(f"{source.name} holds no data file ({', '.join(SUFFIXES)}).")
        store.require_intact(source.files)
    return sources
