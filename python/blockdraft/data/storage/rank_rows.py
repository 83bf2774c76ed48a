"""Under torchrun, gives every process the very rows that the first one stored, whether or not they share a disk."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from blockdraft.data.storage import store
from blockdraft.data.writing.ranks import Ranks
from blockdraft.errors import UserError

BYTES_IN_A_MESSAGE = 64 << 20


def send_rows(ranks: Ranks, files: list[Path]) -> None:
    """On the first process, for the files of one folder."""
    manifest = files[0].with_name(store.MANIFEST).read_text()
    sizes = {str(file): file.stat().st_size for file in files}
    ranks.gather({"manifest": manifest, "sizes": sizes})
    if any(ranks.gather(False)):
        for path in files:
            with path.open("rb") as file:
                while block := file.read(BYTES_IN_A_MESSAGE):
                    ranks.broadcast(bytearray(block))


@contextmanager
def received_rows(ranks: Ranks, cache: Path) -> Iterator[list[Path]]:
    """On each of the others. If it cannot see the same files, these are copies, which last while they are open."""
    offer = ranks.gather()[0]
    files = list(map(Path, offer["sizes"]))
    lacks = not _has_same_rows(files[0].parent, offer["manifest"])
    with ExitStack() as cleanup:
        if lacks:
            cache.mkdir(parents=True, exist_ok=True)
            folder = cleanup.enter_context(TemporaryDirectory(dir=cache, ignore_cleanup_errors=True))
            files = [Path(folder, file.name) for file in files]
        if any(ranks.gather(lacks)):
            for path, size in zip(files, offer["sizes"].values(), strict=True):
                _receive(ranks, size, cleanup.enter_context(path.open("wb")) if lacks else None)
        yield files


def _has_same_rows(folder: Path, manifest: str) -> bool:
    """Another machine's cache may hold other replies under the same name, which the manifest's checksums show."""
    with suppress(OSError, ValueError, UserError):
        return (folder / store.MANIFEST).read_text() == manifest and bool(store.RowFolder(folder, "train").finished())
    return False


def _receive(ranks: Ranks, size: int, file: BinaryIO | None) -> None:
    for start in range(0, size, BYTES_IN_A_MESSAGE):
        ranks.broadcast(block := bytearray(min(BYTES_IN_A_MESSAGE, size - start)))
        if file:
            file.write(block)
            file.flush()
