"""The C++ engine. Import it from here, after torch has loaded the libraries that it links to."""

from importlib.util import find_spec
from pathlib import Path

import torch

from blockdraft.errors import UserError

__all__ = ["TORCH_SERIES", "engine"]


def _series_built_for() -> str:
    """The build leaves it beside the engine, which must not be loaded into another torch even to ask."""
    spec = find_spec("blockdraft._engine")
    record = Path(spec.origin).resolve().with_name("torch_series.txt") if spec and spec.origin else None
    if not record or not record.exists():
        raise UserError("The engine, or the record of its build, is missing: install blockdraft again.")
    return record.read_text().strip()


TORCH_SERIES = _series_built_for()

if not torch.__version__.startswith(f"{TORCH_SERIES}."):
    raise UserError(
        f"blockdraft was built for torch {TORCH_SERIES}, but torch {torch.__version__} is installed. "
        f"Run: pip install 'torch=={TORCH_SERIES}.*'. Or, to keep this torch, install blockdraft again with pip's "
        "--no-build-isolation, as docs/install.md describes."
    )

try:
    import blockdraft._engine as engine
except ImportError as error:
    raise UserError(
        f"The engine does not load beside torch {torch.__version__}: {error}. "
        "Install the build of torch that it was compiled with, or install blockdraft again."
    ) from error
