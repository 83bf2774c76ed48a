"""The drafter of --init. One that another run may change is copied to RUN/init, so that this run can always resume."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockdraft.console import warn
from blockdraft.drafters import open_drafter, run_of
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.export.card import read_figures
from blockdraft.hub import model_folder
from blockdraft.training.cluster import Cluster
from blockdraft.training.job import Job
from blockdraft.training.trained_prompts import TRAINED_PROMPTS, trained_prompts

_SOURCE = "copied-from.json"  # the engine knows the copy by this name
_FORMAT_VERSION = 1


@contextmanager
def initial_drafter(job: Job, out: Path, cluster: Cluster) -> Iterator[str | None]:
    """What the engine is given for --init. All processes get the same weights."""
    if not (name := job.settings.init):
        yield name
        return
    copy = out / "init"
    in_use = (out / "run.json").exists() and _is_copy_of(name, copy)
    if cluster.leads and (run := run_of(name)) and not in_use and not engine.recorded_identity(out):
        _copy(name, run, job, copy)
    cluster.gather()
    if _is_copy_of(name, copy):
        yield str(copy)
    elif run_of(name):  # the engine compares its weights with those that the run began with
        with open_drafter(name, job.target) as folder:
            yield str(folder)
    else:
        yield name


def warn_of_unknown_prompts(name: str) -> None:
    """For a run that holds out rows of its data, if our earlier training may have had their prompts."""
    if not run_of(name) and read_figures(model_folder(name, weights=False)):
        warn(
            f"The prompts that {name} was trained on are not known. Any that are held out now flatter it. "
            "Name the drafter inside its run's folder, or give --eval-data."
        )


def _names(name: str) -> list[str]:
    return [str(name), str(Path(name).expanduser().resolve())]


def _is_copy_of(name: str, copy: Path) -> bool:
    try:
        return not set(json.loads((copy / _SOURCE).read_bytes())["names"]).isdisjoint(_names(name))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _copy(name: str, run: Path, job: Job, copy: Path) -> None:
    """The note of its source is empty until the copy is whole."""
    with open_drafter(name, job.target) as folder:
        if folder.resolve().is_relative_to(copy.parent.resolve()):
            raise UserError(f"--init {name} is part of the run in --out. Name another --out.")
        try:
            copy.mkdir(parents=True, exist_ok=True)
            (copy / _SOURCE).write_text("")
            for file in ("config.json", "model.safetensors"):
                shutil.copyfile(folder / file, copy / file)
            (copy / TRAINED_PROMPTS).write_bytes(trained_prompts(run, job))
            (copy / _SOURCE).write_text(json.dumps({"format_version": _FORMAT_VERSION, "names": _names(name)}))
        except OSError as error:
            raise UserError(f"Cannot copy the drafter of --init to {copy}: {error}") from error
