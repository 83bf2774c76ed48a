"""One folder for a base model and its adapter, so that everything else can go on taking a target to be a folder.

It is in the cache, and holds links to their files, a config, and the list of changes that
src/target/formats/adapter.h reads. No weights are copied.
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blockdraft.adapters.lora import Lora
from blockdraft.data.keys import key_of
from blockdraft.model_files import ADAPTER_CHANGES, ADAPTER_TENSORS, ADAPTER_WEIGHTS, VOCABULARIES, read_json
from blockdraft.settings import Compute

_FORMAT_VERSION = 1
_TOKENIZER_FILES = ("tokenizer*", "*token*.json", "vocab*", "merges*", "chat_*", "additional_chat_templates")
_WEIGHT_FILES = ("*.safetensors", "model.safetensors.index.json", "hf_quant_config.json")


def joined_folder(base: Path, lora: Lora) -> Path:
    """It stays the same folder when the base's weights arrive later."""
    links = _text_files(base, lora.folder) | {ADAPTER_TENSORS: (lora.folder / ADAPTER_WEIGHTS).absolute()}
    written = _descriptions(read_json(base / "config.json"), lora)
    folder = Compute().cache / "adapters" / key_of(base.absolute(), links, written) / Path(lora.name).name
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in written.items():
        if not (folder / name).exists():
            _write_json(folder / name, values)
    weights = _files(base, _WEIGHT_FILES)
    weights.pop(ADAPTER_WEIGHTS, None)
    _link(folder, weights | links)
    return folder


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _text_files(base: Path, adapter: Path) -> dict[str, Path]:
    """A tokenizer that was saved with the adapter replaces the base's whole, since their files do not mix."""
    patterns = ("generation_config.json", *_TOKENIZER_FILES)
    return _files(base, patterns[:1] if has_tokenizer(adapter) else patterns) | _files(adapter, patterns)


def _descriptions(config: dict[str, Any], lora: Lora) -> dict[str, Any]:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    unties = lora.changes_tables and any(each.get("tie_word_embeddings") for each in (config, text))
    if unties:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if lora.vocabulary:
        text["vocab_size"] = lora.vocabulary
    changes = {
        "format_version": _FORMAT_VERSION,
        "unties": unties,
        "copies": lora.copies_for_tied_base() if unties else lora.copies,
        "updates": {name: asdict(update) for name, update in lora.updates.items()},
    }
    return {"config.json": config, ADAPTER_CHANGES: changes}


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {path.name: path.absolute() for pattern in patterns for path in folder.glob(pattern)}


def _write_json(path: Path, values: Any) -> None:
    """The processes of a cluster all do so at once."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as file:
        json.dump(values, file, indent=2, sort_keys=True)
    Path(file.name).replace(path)


def _link(folder: Path, files: dict[str, Path]) -> None:
    for link in folder.iterdir():
        if link.is_symlink() and not link.exists():  # the base was saved again, in other shards
            link.unlink(missing_ok=True)
    for name, file in files.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(file)
