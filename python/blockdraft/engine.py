"""The C++ engine. Import it from here, after torch has loaded the libraries that it links to."""

import importlib
from typing import Any

import torch

from blockdraft.errors import UserError

TORCH_SERIES = "2.11"

if not torch.__version__.startswith(f"{TORCH_SERIES}."):
    raise UserError(
        f"blockdraft was built for torch {TORCH_SERIES}, but torch {torch.__version__} is installed. "
        f"Run: pip install 'torch=={TORCH_SERIES}.*'"
    )

try:
    engine: Any = importlib.import_module("blockdraft._engine")
except ImportError as error:
    raise UserError(
        f"The engine does not load beside torch {torch.__version__}: {error}. "
        "Install the build of torch that it was compiled with, or install blockdraft again."
    ) from error
