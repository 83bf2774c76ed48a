"""Chooses the files to read from a folder or among a pattern's matches, and names those that are left out."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from blockdraft.console import warn
from blockdraft.data.files.containers import reader_of
from blockdraft.data.storage import store
from blockdraft.errors import UserError

FILES_NAMED = 20

# Files that hold no data, and are passed over without a word.
_NEVER_DATA = re.compile(
    r"\..*|readme|licen[cs]e|dataset_(infos?|dict)\.json|.*\.(md|rst|py|sh|ipynb|ya?ml|toml|lock|png|jpe?g|svg)",
    re.IGNORECASE,
)
_BESIDE_SAVED_ROWS = ("state.json", store.MANIFEST, store.SKIPPED)
_DOCUMENT = re.compile(r"(readme|licen[cs]e|requirements(-dev|-test)?)\.txt", re.IGNORECASE)
_OTHER_SPLITS = {"test", "validation", "valid", "val", "dev", "eval", "held", "heldout"}

# A file or folder, with the reason why it is not read, if there is one.
_Entries = Iterator[tuple[Path, str | None]]


def warn_of_files(what: str, files: Sequence[Path | str], reason: str) -> None:
    if files:
        others = f" and {len(files) - FILES_NAMED:,} more" if len(files) > FILES_NAMED else ""
        warn(f"{what} {', '.join(map(str, files[:FILES_NAMED]))}{others}: {reason}.")


def _saved_rows(state: Path) -> _Entries:
    """The folder is from `save_to_disk`, or from blockdraft."""
    try:
        files = [state.parent / each["filename"] for each in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{state} is not what `save_to_disk` writes. Name the data files themselves.") from None
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing, though {state.name} lists it. Copy the folder again.")
    yield from ((file, None) for file in files)
    for path in sorted(set(state.parent.iterdir()).difference(files)):
        may_be_data = path.is_dir() or reader_of(path)
        if may_be_data and path.name not in _BESIDE_SAVED_ROWS and not _NEVER_DATA.fullmatch(path.name):
            yield path, f"not listed in {state.name}"


def _saved_splits(folder: Path, above: tuple[Path, ...]) -> _Entries:
    if not (folder / "train").is_dir():
        raise UserError(f"{folder} holds several splits and none is called train. Name the folder of one.")
    yield from _entries(folder / "train", above)
    for path in sorted(folder.iterdir()):
        if (path.is_dir() or reader_of(path)) and path.name != "train" and not _NEVER_DATA.fullmatch(path.name):
            yield path, "not of the train split"


def _plain_folder(folder: Path, above: tuple[Path, ...]) -> _Entries:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "_")):
            yield from _entries(path, above)
        elif path.is_dir() or path.name.startswith("."):
            if any(map(reader_of, path.rglob("*") if path.is_dir() else [path])):
                yield path, "hidden by a name that starts with . or _"
        elif _DOCUMENT.fullmatch(path.name):
            yield path, "taken for documentation"
        elif not _NEVER_DATA.fullmatch(path.name):
            if not path.is_file():
                yield path, "not a regular file"
            else:
                yield path, None if reader_of(path) else "the name tells no format that blockdraft reads"


def _entries(folder: Path, above: tuple[Path, ...] = ()) -> _Entries:
    if folder.resolve() in above:
        return iter([(folder, "a link to a folder that is already read")])
    above = (*above, folder.resolve())
    store.require_finished(folder)
    if (folder / "dataset_dict.json").is_file():
        return _saved_splits(folder, above)
    return _saved_rows(state) if (state := folder / "state.json").is_file() else _plain_folder(folder, above)


def _other_splits(folder: Path, files: list[Path]) -> list[Path]:
    """A downloaded data set keeps its splits side by side."""
    words = {file: set(re.findall("[a-z]+", str(file).removeprefix(str(folder)).lower())) for file in files}
    has_train = any("train" in each for each in words.values())
    return [file for file in files if has_train and words[file] & _OTHER_SPLITS and "train" not in words[file]]


def folder_files(folder: Path) -> list[Path]:
    reasons = dict(_entries(folder))
    files = [path for path, reason in reasons.items() if not reason]
    if any(file.suffix.lower() != ".pkl" for file in files):
        reasons |= {
            file: ".pkl is read only if there is no other data" for file in files if file.suffix.lower() == ".pkl"
        }
    reasons |= dict.fromkeys(_other_splits(folder, files), "not of the train split")
    paths: dict[str | None, list[Path]] = defaultdict(list)
    for path, reason in reasons.items():
        paths[reason].append(path)
    for reason in filter(None, paths):
        warn_of_files("Not reading", paths[reason], reason)
    return paths[None]


def matching_files(matches: list[Path]) -> list[Path]:
    files = [path for path in dict.fromkeys(matches) if path.is_file()]
    covered = {*files, *(folder for file in files for folder in file.parents)}
    others = [path for path in matches if path not in covered]
    warn_of_files("Not reading", others, "a pattern takes only files, so give a folder a --data of its own")
    return files
