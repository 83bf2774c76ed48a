"""Intermediate values, to compare with another implementation."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from blockdraft.drafters import open_drafter
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import TargetName, model_folder
from blockdraft.settings import Compute

_HEADER_BYTES = 2**20


def trace(
    target: TargetName,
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
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            if b'"target_logits":' not in file.read(_HEADER_BYTES):
                raise UserError(f"{out} exists and is no earlier trace. Name another --out.")
    model = engine.Target(model_folder(target), (compute or Compute()).backend())
    request = {"rows": rows, "anchors": anchors, "taps": taps, "gradients": gradients, "chunk_anchors": chunk_anchors}
    with open_drafter(drafter, target) if drafter else nullcontext() as folder:
        engine.trace(model, folder, request | {"loss": loss, "dpace": dpace}, out)
