"""Training, from Python: `train` and `plan` take the flags of the commands of those names as keywords."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from blockdraft.training.job import Job
from blockdraft.training.planning import plan_job
from blockdraft.training.running import Interrupted, run_job

__all__ = ["Interrupted", "plan", "train"]


def train(
    target: str | Path, out: str | Path, *, on_metrics: Callable[[dict[str, Any]], None] | None = None, **settings: Any
) -> dict[str, Any]:
    """Returns the run's summary. `on_metrics` is given each line of metrics.jsonl. Ctrl-C saves, then raises."""
    return run_job(Job.from_keywords(target, **settings), Path(out), on_metrics)


def plan(
    target: str | Path, *, gpus: str | None = None, reply_tokens: int | None = None, **settings: Any
) -> dict[str, Any]:
    """Placement, peak memory and estimated time, on this machine or on `gpus` such as "8xH200"."""
    return plan_job(Job.from_keywords(target, **settings), gpus, reply_tokens)
