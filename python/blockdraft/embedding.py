"""Single rows of a target's embedding, read without the rest of its weights."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from blockdraft.model_files import ADAPTER_CHANGES, ADAPTER_TENSORS

# A tied table may be stored as the head alone.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "")
_OF_OTHER_FAMILIES = (
    "embed",
    "transformer.wte",
    "transformer.word_embeddings",
    "backbone.embeddings",
    "gpt_neox.embed_in",
    "model.tok_embeddings",
)
_NAMES = (
    *(f"{prefix}embed_tokens.weight{end}" for prefix in _PREFIXES for end in ("", "_packed")),
    *(f"{module}.weight" for module in (*_OF_OTHER_FAMILIES, "lm_head")),
)
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
_SAMPLED_ROWS = 255


def _saved_by_adapter(folder: Path) -> str:
    """The name of the adapter's tensor that replaces the embedding, if it has one."""
    changes = folder / ADAPTER_CHANGES
    return json.loads(changes.read_bytes())["copies"].get("embed_tokens.weight", "") if changes.exists() else ""


class Embedding:
    def __init__(self, table: Any) -> None:
        self._table = table
        self.rows: int = table.get_shape()[0]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """None if the weights are absent, damaged or quantised. The engine says what is wrong when it loads them."""
        try:
            if saved := _saved_by_adapter(folder):
                files = {saved: ADAPTER_TENSORS}
            elif (folder / "model.safetensors").exists():
                files = dict.fromkeys(safe_open(folder / "model.safetensors", "pt").keys(), "model.safetensors")
            else:
                files = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
            name = next(name for name in (saved, *_NAMES) if name in files)
            table = safe_open(folder / files[name], "pt").get_slice(name)
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError, StopIteration):
            return None
        is_plain = table.get_dtype() in _PLAIN_DTYPES and len(table.get_shape()) == 2 and all(table.get_shape())
        return cls(table) if is_plain else None

    def relative_norm(self, token: int) -> float:
        """The norm of the token's row over the median row's. 0 for a row that is missing or not finite."""
        return self._norm(token) / self._median if token < self.rows and self._median else 0.0

    @cached_property
    def _median(self) -> float:
        norms = sorted(self._norm(index * self.rows // _SAMPLED_ROWS) for index in range(_SAMPLED_ROWS))
        return norms[_SAMPLED_ROWS // 2]

    def _norm(self, token: int) -> float:
        norm = float(self._table[token : token + 1].double().norm())
        return norm if math.isfinite(norm) else 0.0
