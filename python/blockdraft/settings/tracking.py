"""Where a run's metrics go besides metrics.jsonl."""

import importlib.util
from dataclasses import dataclass

from blockdraft.errors import UserError
from blockdraft.settings.schema import Group, setting


@dataclass(frozen=True, kw_only=True)
class Tracking(Group):
    """Other places for the metrics."""

    tensorboard: bool = setting("Also write the metrics to RUN/tensorboard.", False)
    wandb: str | None = setting("Also send the metrics to this Weights & Biases project.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for extra in ("tensorboard", "wandb"):
            # A folder of that name in the working directory is found too, as a package with no origin.
            if getattr(self, extra) and not getattr(importlib.util.find_spec(extra), "origin", None):
                raise UserError(f"--{extra} needs a package that is not installed. Run: pip install {extra}")
