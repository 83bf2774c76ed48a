"""The numbers of every recipe, as functions of the target's shape. `layering` decides where they apply.

A setting that a recipe leaves out has the engine's default, which never changes. A setting that `defaults` names
needs a `for_new_runs` in settings/training.py, for --help.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from blockdraft.settings import DataSettings

Values = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """Of the target, and of a micro-batch."""

    hidden: int
    layers: int
    mlp_width: int
    batch_tokens: int
    max_positions: int = DataSettings.max_length  # a benchmark's workload has none


def defaults(shape: Shape) -> Values:
    """For a new run that names no recipe. The drafter stays a DFlash, which every engine serves."""
    return {"optimizer": "muon", "schedule": "wsd", "scale_features": True, "adamw_lr_share": 0.1, "head_samples": 128}


def best(shape: Shape) -> Values:
    return defaults(shape) | {"arch": "dflash2", "copy_share": 0.1}


def adapt(shape: Shape) -> Values:
    """Moves the drafter of --init to a fine-tune of its target, or to other text."""
    return defaults(shape) | {"keep_replies": False, "epochs": 2.0}


def long(shape: Shape) -> Values:
    """A short last stage that carries the drafter of --init to long contexts. SpecForge's is one epoch with YaRN."""
    return defaults(shape) | {"rope_scaling": "yarn", "epochs": 1.0, "max_length": min(shape.max_positions, 65536)}


def paper(shape: Shape) -> Values:
    """The DFlash paper's. It gives no batch size; 8 rows a step is SpecForge's. Its gamma is the default."""
    return {
        "layers": 5,
        "block_size": 16,
        "batch_tokens": 3072,
        "anchors": 512,
        "accumulate": 8,
        "epochs": 6.0,
        "loss": "ce",
        "weighting": "decay",
        "optimizer": "adamw",
        "warmup": 0.04,
        "clip": 1.0,
    }


def learning_rate(optimizer: str, shape: Shape, recipe: str = "none") -> float:
    """For the optimizer that is in force, which may not be the recipe's.

    Muon's keeps the spectral norm of an update the same at every width above the one that it was tuned at.
    A long row has few trained tokens, and at the full rate such small steps undo much of what the drafter knew.
    """
    rates = {"adamw": 6e-4, "muon": 2e-3 * min(1.0, math.sqrt(576 / shape.hidden))}
    return rates[optimizer] / 3 if recipe == "long" else rates[optimizer]


RECIPES: dict[str, Callable[[Shape], Values]] = {
    "none": defaults,
    "paper": paper,
    "best": best,
    "adapt": adapt,
    "long": long,
}
