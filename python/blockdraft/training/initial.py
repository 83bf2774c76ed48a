"""The drafter of --init. One that another run may change is copied to RUN/init, so that this run can always resume."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockdraft.drafters import belongs_to_run, open_drafter
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.training.cluster import Cluster

_SOURCE = "copied-from.json"  # the engine knows the copy by this name
_FORMAT_VERSION = 1


@contextmanager
def initial_drafter(name: str | None, target: str, out: Path, cluster: Cluster) -> Iterator[str | None]:
    """What the engine is given for --init. All processes get the same weights."""
    if not name:
        yield name
        return
    copy = out / "init"
    in_use = (out / "run.json").exists() and _is_copy_of(name, copy)
    if cluster.leads and belongs_to_run(name) and not in_use and not engine.recorded_identity(out):
        _copy(name, target, copy)
    cluster.gather()
    if _is_copy_of(name, copy):
        yield str(copy)
    elif belongs_to_run(name):  # the engine compares its weights with those that the run began with
        with open_drafter(name, target) as folder:
            yield str(folder)
    else:
        yield name


def _names(name: str) -> list[str]:
    return [str(name), str(Path(name).expanduser().resolve())]


def _is_copy_of(name: str, copy: Path) -> bool:
    try:
        return not set(json.loads((copy / _SOURCE).read_bytes())["names"]).isdisjoint(_names(name))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _copy(name: str, target: str, copy: Path) -> None:
    """The note of its source is empty until the copy is whole."""
    with open_drafter(name, target) as folder:
        if folder.resolve().is_relative_to(copy.parent.resolve()):
            raise UserError(f"--init {name} is part of the run in --out. Name another --out.")
        try:
            copy.mkdir(parents=True, exist_ok=True)
            (copy / _SOURCE).write_text("")
            for file in ("config.json", "model.safetensors"):
                shutil.copyfile(folder / file, copy / file)
            (copy / _SOURCE).write_text(json.dumps({"format_version": _FORMAT_VERSION, "names": _names(name)}))
        except OSError as error:
            raise UserError(f"Cannot copy the drafter of --init to {copy}: {error}") from error
