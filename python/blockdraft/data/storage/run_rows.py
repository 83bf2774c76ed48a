"""RUN/rows/: the rows that were made for a run, so that it resumes without the cache, the server or the sources.

`index.json` names a folder of rows for each source, and holds the prompts of --eval-data and the run's date.
"""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from blockdraft.console import warn
from blockdraft.data import chunks
from blockdraft.data.keys import key_of
from blockdraft.data.rows import Counts
from blockdraft.data.storage import store
from blockdraft.errors import UserError

FORMAT = 1
FOLDER = "rows"
INDEX = "index.json"
_FOLDER_NAME = re.compile("[0-9a-f]{32}")

Prompts = list[list[int]]


@dataclass(frozen=True)
class Origin:
    """What rows were made from, in terms that hold on any machine."""

    name: str
    settings: str
    content: str | None = None  # unknown if the source is not on this machine
    by_first_release: bool = field(default=False, compare=False)  # whose readers may have made other rows

    @property
    def folder(self) -> str:
        return key_of(self.settings, self.content)


class _HeldFile:
    """A file of the cache that can still be copied after the cache has been removed or rebuilt."""

    def __init__(self, path: Path, *, link: bool) -> None:
        self._path, self._link = path, link
        self._content = pa.OSFile(str(path)) if link else pa.BufferReader(path.read_bytes())

    def put_in(self, folder: Path) -> None:
        place = folder / self._path.name
        with suppress(OSError):
            if self._link and os.path.samestat(self._path.stat(), os.fstat(self._content.fileno())):
                return place.hardlink_to(self._path)
        with place.open("wb") as file:
            return shutil.copyfileobj(self._content, file)


class RunRows:
    """Until `save` it only reads, because the engine may yet refuse the run. A run with no checkpoint starts anew."""

    def __init__(self, out: Path, *, resumes: bool) -> None:
        self.resumes, self._path = resumes, out / FOLDER
        self.date = datetime.now()
        self._stored: list[Origin] = []
        self._stored_prompts: dict[str, Prompts] = {}
        self._used: list[Origin] = []
        self._used_prompts: dict[str, Prompts] = {}
        self._new: dict[str, list[_HeldFile]] = {}
        self._spared: set[Path] = set()
        self._has_index = False
        self._eval_content: str | None = None
        try:
            self._read(json.loads((self._path / INDEX).read_bytes()))
        except FileNotFoundError:
            pass  # a new run, or one of the first release
        except (ValueError, LookupError, TypeError):
            warn(f"{self._path / INDEX} is damaged, so the rows are taken from --data again.")

    def find(self, origin: Origin) -> tuple[list[Path], Counts] | None:
        """The run's own files of these rows, if it has them intact."""
        for stored in self._stored if self.resumes else []:
            if stored.folder == origin.folder or replace(stored, content=None) == origin:
                folder = store.RowFolder(self._path / stored.folder, "train")
                with suppress(UserError):  # its manifest is damaged
                    if counts := folder.finished():
                        self._used.append(replace(stored, name=origin.name))
                        return folder.files(), replace(counts[0], name=origin.name)
        return None

    def may_be_by_first_release(self, origin: Origin) -> bool:
        """Whether the run may have begun on rows that the first release cached, which kept no index."""
        is_marked = any(each.by_first_release and each.folder == origin.folder for each in self._stored)
        return self.resumes and (is_marked or not self._has_index)

    @property
    def began_in_first_release(self) -> bool:
        """Any later one records the scales of the features when a run begins."""
        return self.resumes and "feature_exponents" not in json.loads(self._path.with_name("run.json").read_bytes())

    def add(self, origin: Origin, cached: store.RowFolder) -> None:
        """Only large files are linked, because a link shares any damage that the cache's file comes to."""
        link = chunks.are_large(cached.files())
        held = [_HeldFile(file, link=link) for file in cached.files()]
        # The manifest goes last, because files that are newer than it are checked whole.
        self._new[origin.folder] = [*held, _HeldFile(cached.path / store.MANIFEST, link=False)]
        self._used.append(origin)

    def spare(self, files: list[Path]) -> None:
        """Those of a source, because --data may name rows that the run once made."""
        self._spared |= {file.resolve().parent for file in files}

    def prompts(self, key: str, content: str | None, read: Callable[[], Prompts]) -> Prompts:
        """Those of --eval-data. Files whose `content` has changed are read again, so that the engine notices."""
        has_changed = content and self._eval_content and content != self._eval_content
        is_stored = self.resumes and key in self._stored_prompts and not has_changed
        self._used_prompts = {key: self._stored_prompts[key] if is_stored else read()}
        self._eval_content = content or self._eval_content
        return self._used_prompts[key]

    def save(self) -> None:
        """Once the engine has accepted the rows. A failure is no reason to give up the run."""
        draft = self._path / ".draft"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            for name, files in self._new.items():
                draft.mkdir(parents=True)
                for file in files:
                    file.put_in(draft)
                store.write_dataset_state(draft, name)
                shutil.rmtree(self._path / name, ignore_errors=True)
                draft.replace(self._path / name)
            self._path.mkdir(exist_ok=True)
            index = {"format_version": FORMAT, "date": self.date.isoformat(), "sources": list(map(asdict, self._used))}
            index |= {"eval_content": self._eval_content, "eval_prompts": self._used_prompts}
            store.write_json(self._path / INDEX, index, indent=None)
            self._remove_superseded()
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            warn(f"The rows cannot be kept in {self._path} ({error.strerror}). To resume, the run will need the cache.")
        self._new.clear()

    def _remove_superseded(self) -> None:
        named = {origin.folder for origin in self._used}
        for path in self._path.iterdir():
            if _FOLDER_NAME.fullmatch(path.name) and path.name not in named and path.resolve() not in self._spared:
                shutil.rmtree(path, ignore_errors=True)

    def _read(self, index: dict[str, Any]) -> None:
        if index["format_version"] > FORMAT:
            raise UserError(f"{self._path} was written by a later version of blockdraft. Upgrade to resume the run.")
        self._stored = [Origin(**each) for each in index["sources"]]
        self._stored_prompts = dict(index["eval_prompts"])
        if self.resumes:
            self.date = datetime.fromisoformat(index["date"])
            self._eval_content = index.get("eval_content")
        self._has_index = True
