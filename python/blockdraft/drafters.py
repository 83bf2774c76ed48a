"""Finds a drafter that is named by a Hub id, its own folder, a run's folder or a checkpoint."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockdraft.console import warn
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import TargetName, model_folder


@contextmanager
def open_drafter(name: str | Path, target: TargetName, *, weights: bool = True) -> Iterator[Path]:
    """A folder with its config, and with its weights if they are asked for. That of a checkpoint is temporary."""
    path = Path(name).expanduser()
    if _is_run(path) and _drafter_is_newest(path):
        yield path / "drafter"
    elif _is_run(path) or _is_checkpoint(path):
        with tempfile.TemporaryDirectory(prefix="blockdraft-drafter-") as folder:
            target_folder = model_folder(target, weights=False)
            for warning in engine.write_saved_drafter(path, target_folder, folder, weights):
                warn(warning)
            yield Path(folder)
    elif not (path / "config.json").exists() and any(path.glob("part-*-of-*.safetensors")):
        raise UserError(f"{name} is a checkpoint without its run.json. Name it as RUN/checkpoints/{path.name}.")
    else:
        yield model_folder(name, weights=weights)


def run_of(name: str | Path) -> Path | None:
    """The folder of the run that this drafter belongs to, which may change or delete it as it goes on."""
    path = Path(name).expanduser().resolve()
    if _is_checkpoint(path):
        return path.parent.parent
    run = path.parent if path.name in ("best", "drafter") and not _is_run(path) else path
    return run if _is_run(run) else None


def _is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and not (path / "config.json").exists()


def _is_checkpoint(path: Path) -> bool:
    folder = path.resolve().parent
    return folder.name == "checkpoints" and _is_run(folder.parent) and not (path / "config.json").exists()


def _drafter_is_newest(run: Path) -> bool:
    """A run that is being extended still has the drafter with which it finished before."""
    if not (run / "drafter/config.json").is_file():
        return False
    if not any(run.glob("checkpoints/step-*")):
        return True
    try:
        return bool(json.loads((run / "summary.json").read_bytes())["finished"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
