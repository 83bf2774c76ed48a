"""Intermediate values, to compare with another implementation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from blockdraft.engine import engine
from blockdraft.hub import model_folder
from blockdraft.settings import Compute


def trace(
    target: str | Path,
    rows: Sequence[Mapping[str, Sequence[int]]],
    out: Path,
    *,
    drafter: str | Path | None = None,
    anchors: Sequence[int] = (),
    taps: Sequence[int] = (),
    gradients: bool = False,
    loss: str = "ce",
    dpace: bool = False,
    chunk_anchors: int | None = None,
    compute: Compute | None = None,
) -> None:
    """Packs token rows into one pass, and writes a safetensors file. Anchors count through the packed tokens."""
    model = engine.Target(model_folder(target), (compute or Compute()).backend())
    request = {"rows": rows, "anchors": anchors, "taps": taps, "gradients": gradients, "chunk_anchors": chunk_anchors}
    engine.trace(model, drafter and model_folder(drafter), request | {"loss": loss, "dpace": dpace}, out)
