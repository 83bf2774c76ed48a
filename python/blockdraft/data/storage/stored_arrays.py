"""Arrays that stay in their files, and are read in parts."""

import resource
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from blockdraft._engine import WatchedFile


@dataclass(frozen=True)
class StoredArray:
    """A slice of it reads nothing. `np.asarray` reads it, and fails if the file has been edited or cut."""

    file: "WatchedFile"
    position: int  # in bytes
    dtype: np.dtype[Any]
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> Self:
        indices = range(self.size)[part]
        return replace(self, position=self.position + indices.start * self.dtype.itemsize, size=len(indices))

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return np.frombuffer(self.file.read(self.position, self.size * self.dtype.itemsize), self.dtype)


Values = NDArray[Any] | StoredArray


def prefetch(values: Values) -> None:
    """Lets the reads of many arrays overlap."""
    if isinstance(values, StoredArray):
        values.file.prefetch(values.position, values.size * values.dtype.itemsize)


def open_watched(paths: list[Path]) -> list["WatchedFile"]:
    """They all stay open, and a data set may have more than the usual limit of 1,024."""
    from blockdraft.engine import engine

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return list(map(engine.WatchedFile, paths))
