"""Finds the folder of a model that is named by a path or a Hub id."""

import sys
from contextlib import nullcontext
from pathlib import Path

from blockdraft.errors import UserError

# Never pickles, and never code.
_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHT_FILES = ["*.safetensors"]  # Qwen's FP8 releases have layers-N.safetensors
_OTHER_COPIES = ["*/*.safetensors", "consolidated*"]


def model_folder(name: str | Path, *, weights: bool = True) -> Path:
    """Downloads what is missing: the config and tokenizer, and the weights if they are asked for."""
    path = Path(name).expanduser()
    if (path / "run.json").is_file() and not (path / "config.json").exists():
        raise UserError(f"{name} is a run, which can stand for a drafter but not for a target.")
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds config.json and the safetensors.")
    if path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
        raise UserError(f"There is no folder {name}.")

    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        patterns = _DESCRIPTION_FILES + (_WEIGHT_FILES if weights else [])
        shows_bars = weights and sys.stderr.isatty() and not _has_cached_weights(str(name))
        with nullcontext() if shows_bars else disable_progress_bars():
            return Path(snapshot_download(str(name), allow_patterns=patterns, ignore_patterns=_OTHER_COPIES))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is neither a folder nor a model that the Hub serves: {reason}") from error


def _has_cached_weights(name: str) -> bool:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, allow_patterns=_WEIGHT_FILES, ignore_patterns=_OTHER_COPIES, local_files_only=True
        )
    except OSError:  # also raised if only some of the files are there
        return False
    return any(Path(folder).glob("*.safetensors"))
