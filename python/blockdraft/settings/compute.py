"""The settings of every command that runs a model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from blockdraft.settings.schema import Group, Range, one_of, require_representable, setting

if TYPE_CHECKING:
    from blockdraft._engine import Backend

PRECISIONS = ("fp32", "bf16", "fp8")


@dataclass(frozen=True, kw_only=True)
class Compute(Group):
    """Where and how a model runs."""

    device: str | None = setting("cpu or cuda:N. Default: a GPU if there is one.", None)
    precision: str | None = setting(
        "Default: bf16 on a GPU, fp32 on the CPU.", None, one_of(*PRECISIONS, unlisted=("",)), fixed=True
    )
    kernels: str = setting(
        "portable leaves out the kernels that need Hopper, and reference runs every op in plain ATen.",
        "auto",
        one_of("auto", "portable", "reference", unlisted=("twins",)),
    )
    seed: int = setting("Decides every random draw.", 0, Range(0, 2**63 - 1), fixed=True)
    cache_dir: Path | None = setting("For prepared data and tuned kernels. Default: ~/.cache/blockdraft.", None)

    @property
    def cache(self) -> Path:
        cache = self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockdraft"
        require_representable("cache_dir", cache)
        return cache

    def backend(self) -> "Backend":
        from blockdraft.engine import engine

        return engine.Backend(self.device or "", self.precision or "", self.kernels, self.cache)
