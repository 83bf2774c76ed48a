"""The C++ engine. Import it from here, after torch has loaded the libraries that it links to."""

import torch

from blockdraft.errors import UserError

__all__ = ["TORCH_SERIES", "engine"]

TORCH_SERIES = "2.11"

if not torch.__version__.startswith(f"{TORCH_SERIES}."):
    raise UserError(
        f"blockdraft was built for torch {TORCH_SERIES}, but torch {torch.__version__} is installed. "
        f"Run: pip install 'torch=={TORCH_SERIES}.*'"
    )

try:
    import blockdraft._engine as engine
except ImportError as error:
    raise UserError(
        f"The engine does not load beside torch {torch.__version__}: {error}. "
        "Install the build of torch that it was compiled with, or install blockdraft again."
    ) from error
