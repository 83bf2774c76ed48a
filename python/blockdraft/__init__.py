"""Train, evaluate and export DFlash speculative-decoding drafters."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blockdraft.decoding import evaluate as evaluate
    from blockdraft.decoding import generate as generate
    from blockdraft.training import plan as plan
    from blockdraft.training import train as train

# Imported on first use, since torch takes seconds to load.
_MODULE_OF = {"evaluate": "decoding", "generate": "decoding", "plan": "training", "train": "training"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
