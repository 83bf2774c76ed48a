"""Copies a run's metrics to TensorBoard and Weights & Biases as they come."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from blockdraft.console import warn
from blockdraft.errors import UserError
from blockdraft.report.records import Json, read_settings
from blockdraft.settings import Tracking

Sink = Callable[[int, dict[str, float]], None]


@contextmanager
def track(run: Path, tracking: Tracking) -> Iterator[Callable[[Json], None]]:
    """Gives a function of each line of metrics.jsonl. Nothing opens before the first, so only rank 0 opens anything."""
    if tracking.wandb:
        _log_in_to_wandb()
    with ExitStack() as stack:
        sinks: list[Sink] | None = None

        def log(line: Json) -> None:
            nonlocal sinks
            if sinks is None:
                sinks = [stack.enter_context(_tensorboard(run, line))] if tracking.tensorboard else []
                sinks += [stack.enter_context(_wandb(run, tracking.wandb))] if tracking.wandb else []
            for sink in sinks:
                sink(line["step"], _scalars(line))

        yield log


def _scalars(line: Json) -> dict[str, float]:
    group = "train" if "loss" in line else "eval"
    scalars = {f"{group}/{key}": value for key, value in line.items() if isinstance(value, int | float)}
    del scalars[f"{group}/step"]
    scalars |= {f"busy/worker_{index}": share for index, share in enumerate(line.get("busy", []))}
    positions = enumerate(line.get("acceptance_by_position", []), 1)
    return scalars | {f"position/{position:02}": share for position, share in positions}


@contextmanager
def _tensorboard(run: Path, first: Json) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    # Hides what an interrupted run wrote after its last checkpoint.
    with SummaryWriter(run / "tensorboard", purge_step=first["step"] + ("loss" not in first)) as writer:

        def log(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)

        yield log


def _log_in_to_wandb() -> None:
    """Now, because it may ask for a key, and the first step can be hours away."""
    import wandb

    try:
        wandb.login(verify=False)
    except wandb.Error as error:
        raise UserError(f"--wandb cannot log in: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error


@contextmanager
def _wandb(run: Path, project: str) -> Iterator[Sink]:
    import wandb

    identity = run / "wandb-id"  # a resumed run continues its page
    if not identity.exists():
        identity.write_text(uuid.uuid4().hex)
    name, settings = run.resolve().name, read_settings(run)
    try:
        session = wandb.init(
            project=project, name=name, id=identity.read_text(), resume="allow", dir=run, config=settings
        )
    except wandb.Error as error:
        warn(f"Training goes on without Weights & Biases: {error}")
        yield lambda step, scalars: None
        return
    with session:
        session.define_metric("*", step_metric="step")  # its own step cannot go back, as a resumed run's does
        yield lambda step, scalars: session.log({"step": step, **scalars})
