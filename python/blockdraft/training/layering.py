"""Decides the settings that were not given.

Strongest first: flags, --config, the record of a run that resumes, the recipe, the defaults for new runs, and the
engine's own defaults.
"""

from collections.abc import Mapping
from typing import Any

from blockdraft.settings import TrainSettings
from blockdraft.settings.schema import settings_of
from blockdraft.training.recipes import RECIPES, Shape, Values, learning_rate

# A recipe's setting gives way to its rival, which it would otherwise override or contradict.
_RIVALS = {"steps": "epochs", "weighting": "gamma", "keep_replies": "regenerate_share"}

# The drafter of --init decides these.
_SHAPE = ("layers", "taps", "mlp_width", "block_size", "window", "full_layers", "causal")


def from_record(given: Values, identity: Mapping[str, Any]) -> Values:
    """What a run began with, whatever the defaults and recipes are now. The engine restores the precisions itself."""
    names = {field.name for field, about in settings_of(TrainSettings) if about.fixed} | {"seed"}
    names -= {"target_precision", *given}
    if given.get("extend") and "epochs" in given:
        names.discard("steps")  # they follow from the epochs again
    if "layers" in given and given["layers"] != identity.get("layers"):
        names.discard("full_layers")  # the engine then refuses the change, and not a layer that is gone
    return {name: identity.get(name) for name in names}


def from_recipe(name: str, given: Values, target: Mapping[str, Any], initial_arch: str | None = None) -> Values:
    """`target` is an `engine.target_config` or an `engine.workload_shape`, and `initial_arch` is that of --init."""
    batch_tokens = given.get("batch_tokens", target.get("batch_tokens", TrainSettings.batch_tokens))
    positions = target.get("max_positions", Shape.max_positions)
    shape = Shape(target["hidden"], target["layers"], target["mlp_width"], batch_tokens, positions)
    values = {key: value for key, value in RECIPES[name](shape).items() if _RIVALS.get(key) not in given}
    if initial_arch:
        extends = (initial_arch, values.get("arch")) == ("dflash", "dflash2")
        values = {key: value for key, value in values.items() if key not in _SHAPE and (key != "arch" or extends)}
    if given.get("regenerate_share", 1) < 1:
        values["labels"] = "target"
    optimizer = (values | given).get("optimizer", TrainSettings.optimizer)
    values["lr"] = learning_rate(optimizer, shape, name)
    return {key: value for key, value in values.items() if key not in given}
