"""The names of the files in a model's folder, and the reading of those that hold JSON."""

import json
from pathlib import Path
from typing import Any

from blockdraft.errors import UserError

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# PEFT's.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Ours: see adapters/joined_folder.py.
ADAPTER_CHANGES = "adapter.json"
ADAPTER_TENSORS = "adapter.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Name a model's folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values
