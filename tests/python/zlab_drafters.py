"""Tiny random drafters written by z-lab's `dflash` package, for the targets of tiny_models."""

import json
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel
from safetensors.torch import load_file, save_file
from tiny_models import randomise
from transformers import Qwen3Config

TAPS = [0, 2]
MASK_TOKEN = 250
BLOCK_SIZE = 8
WINDOW = 12
ROPE_THETA = 5e5
REMOVED = object()
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _YARN,
    "yarn-untruncated": _YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5},
    "yarn-attention": _YARN | {"attention_factor": 0.9},
    "yarn-mscale": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}


def save_zlab_drafter(folder: Path, **overrides) -> DFlashDraftModel:
    """A sliding layer and a full one, both bidirectional. Its values are those of bf16, so exports keep them."""
    keys = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "is_causal": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "num_target_layers": 4,
        "block_size": BLOCK_SIZE,
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": TAPS},
    }
    model = randomise(DFlashDraftModel(Qwen3Config(**keys | overrides)), seed=1).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return model


def save_scaled_drafter(folder: Path, scaling: str, **overrides) -> DFlashDraftModel:
    rope = SCALINGS[scaling] | {"rope_theta": ROPE_THETA}
    return save_zlab_drafter(folder, rope_parameters=rope, max_position_embeddings=2048, **overrides)


def edit_config(folder: Path, changes: dict) -> None:
    """A key with a dot is nested."""
    config = json.loads((folder / "config.json").read_text())
    for path, value in changes.items():
        section, _, key = path.rpartition(".")
        holder = config[section] if section else config
        holder[key] = value
        if value is REMOVED:
            del holder[key]
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder: Path, changes: dict) -> None:
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not REMOVED}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
