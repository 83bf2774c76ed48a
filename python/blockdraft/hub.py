"""Finds the folder of a model that is named by a path or a Hub id, with the adapter that it may have."""

import glob
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from blockdraft.console import warn
from blockdraft.errors import UserError
from blockdraft.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

if TYPE_CHECKING:
    from blockdraft.adapters.lora import Lora

# Never code. An adapter's weights are among these, as they give the size of its vocabulary.
_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model", ADAPTER_WEIGHTS]
_WEIGHT_FILES = ["*.safetensors"]  # Qwen's FP8 releases have layers-N.safetensors
_OTHER_COPIES = ["*/*.safetensors", "consolidated*"]
_INDEX = "model.safetensors.index.json"
# A pickle that is never opened. A drafter that has it is refused, so the engine must see that it is there.
_MASK_EMBEDDING = "mask_embedding.pt"


@dataclass(frozen=True)
class Adapted:
    """A target that is named by both --target and --adapter."""

    base: str
    adapter: str


TargetName = str | Path | Adapted


@dataclass(frozen=True)
class Model:
    """Its names are Hub ids or absolute paths. With no adapter they are the same."""

    folder: Path
    name: str
    base: str
    lora: "Lora | None" = None
    revision: str | None = None  # of the base, where the adapter names one


def with_adapter(target: TargetName, adapter: str | Path | None) -> TargetName:
    return target if adapter is None else Adapted(str(target), str(adapter))


def model_folder(name: TargetName, *, weights: bool = True) -> Path:
    """Downloads what is missing: the config and tokenizer, and the weights if they are asked for."""
    return find_model(name, weights=weights).folder


def vocabulary_folder(name: TargetName) -> Path:
    """For a model with no adapter. Of its weights, it downloads the shards with the embedding, head and final norm."""
    from blockdraft.engine import engine

    model = find_model(name, weights=False)
    if not Path(model.name).is_absolute():
        _download(model.name, [glob.escape(shard) for shard in engine.vocabulary_shards(model.folder)])
    return model.folder


def find_model(name: TargetName, *, weights: bool = True) -> Model:
    if isinstance(name, Adapted):
        return _adapted(name.adapter, name.base, weights)
    folder = _folder(name, weights)
    if not (folder / ADAPTER_CONFIG).exists():
        return Model(folder, _portable(name), _portable(name))
    # Some trainers save a config beside an adapter. Only the weights tell that from a whole model.
    if (folder / "config.json").exists() and (
        (folder / _INDEX).exists() or (_folder(name, weights=True) / "model.safetensors").exists()
    ):
        _warn_of_adapter_beside_base(str(name))
        return _adapted(str(name), str(name), weights)
    return _adapted(str(name), None, weights)


def _adapted(adapter: str, base: str | None, weights: bool) -> Model:
    """With no `base`, the one that the adapter names."""
    from blockdraft.adapters.joined_folder import joined_folder
    from blockdraft.adapters.lora import Lora

    if not adapter or not ((folder := _folder(adapter, weights=False)) / ADAPTER_CONFIG).exists():
        raise UserError(f"--adapter {adapter!r} has no {ADAPTER_CONFIG}. Name the folder that PEFT saved.")
    lora, revision = Lora(folder, _portable(adapter)), None
    if base is not None:
        base_folder = _folder(base, weights)
    else:
        remedy = f"Name the base with --target, and the adapter with --adapter {adapter}."
        base, revision = lora.config.get("base_model_name_or_path"), lora.config.get("revision")
        if not base or not isinstance(base, str) or not isinstance(revision, str | None):
            raise UserError(f"The adapter {adapter} does not name its base model. {remedy}")
        try:
            base_folder = _folder(base, weights, revision)
        except UserError as error:
            raise UserError(f"The base model of the adapter {adapter} was not found. {error} {remedy}") from error
    if (base_folder / ADAPTER_CONFIG).exists() and not base_folder.samefile(folder):
        raise UserError(f"{base} holds an adapter itself, and only one is merged. Name a model with none as --target.")
    return Model(joined_folder(base_folder, lora), lora.name, _portable(base), lora, revision)


@cache  # a command finds its target many times
def _warn_of_adapter_beside_base(name: str) -> None:
    warn(
        f"{name} holds an adapter beside a model, so it is merged in, as transformers does. "
        f"If the model's weights include it already, move {ADAPTER_CONFIG} away."
    )


def _portable(name: str | Path) -> str:
    path = Path(name).expanduser()
    return str(path.resolve() if path.is_dir() else name)


def _folder(name: str | Path, weights: bool, revision: str | None = None) -> Path:
    path = Path(name).expanduser()
    if (path / "run.json").is_file() and not (path / "config.json").exists():
        raise UserError(f"{name} is a run, which can stand for a drafter but not for a target.")
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds config.json and the safetensors.")
    if path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
        raise UserError(f"There is no folder {name}.")
    return _download(str(name), _WEIGHT_FILES if weights else [], revision)


def _download(name: str, weights: list[str], revision: str | None = None) -> Path:
    """`weights` are patterns."""
    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        patterns = [*_DESCRIPTION_FILES, _MASK_EMBEDDING, *weights]
        shows_bars = weights and sys.stderr.isatty() and not _has_cached_weights(name, weights)
        with nullcontext() if shows_bars else disable_progress_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_COPIES)
            )
    except GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Ask for access on its page of the Hub, and then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is neither a folder nor a model that the Hub serves: {reason}") from error


def _has_cached_weights(name: str, weights: list[str]) -> bool:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=weights, ignore_patterns=_OTHER_COPIES, local_files_only=True)
    except OSError:  # also raised if only some of the files are there
        return False
    return any(Path(folder).glob("*.safetensors"))
