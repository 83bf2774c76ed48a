"""The prompts that a run has trained on or held out. For a run of the first release they are worked out again."""

import json
from contextlib import suppress
from pathlib import Path

from blockdraft.console import say, warn
from blockdraft.data.first_release.runs import FirstReleaseRun
from blockdraft.drafters import run_of
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from blockdraft.training.job import Job

TRAINED_PROMPTS = "trained-prompts"  # 8 bytes for each, as the engine writes them


def trained_prompts(run: Path, job: Job, descendants: tuple[Path, ...] = ()) -> bytes:
    """For `run`, which `job` starts from, and for the runs that it descends from. Their folders stay as they are."""
    old = _as_of_first_release(run, job)
    own = _whole_entries(run / TRAINED_PROMPTS) if (run / TRAINED_PROMPTS).exists() else _recalled(old)
    if (inherited := run / "init" / TRAINED_PROMPTS).exists():
        return own + _whole_entries(inherited)
    if old.init and (parent := run_of(old.init)) and parent not in (run, *descendants):
        return own + trained_prompts(parent, job, (run, *descendants))
    return own


def record_split(out: Path, job: Job) -> None:
    """Before --extend may change the data. If the run's rows are not found, the engine refuses such a change."""
    if engine.recorded_identity(out) and "split" not in json.loads((out / "run.json").read_bytes()):
        say(f"Working out which prompts {out} holds out, since its version did not record them")
        any(engine.record_prompts(out, chunks) for chunks in _as_of_first_release(out, job).possible_rows())


def _as_of_first_release(run: Path, job: Job) -> FirstReleaseRun:
    return FirstReleaseRun(run, model_folder(job.target, weights=False), job.compute.cache)


def _whole_entries(path: Path) -> bytes:
    content = path.read_bytes()
    return content[: len(content) // 8 * 8]


def _recalled(run: FirstReleaseRun) -> bytes:
    say(f"Working out which prompts {run.path} was trained on, since its version did not record them")
    for chunks in run.possible_rows():
        with suppress(UserError):  # they are damaged, or no rows of any run
            if (entries := engine.recall_trained_prompts(run.path, chunks)) is not None:
                return entries
    if lost := run.lost_sources():
        warn(
            f"The prompts that {run.path} was trained on are not known, for lack of {', '.join(lost)}. Any that are "
            "held out now flatter it. Put that back and use a new --out, or give --eval-data."
        )
    else:
        warn(f"The rows of {run.path} cannot be made again exactly, so every prompt of its data counts as trained.")
    return engine.all_prompts(run.all_rows())
