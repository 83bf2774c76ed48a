"""Rewrites a tiny drafter in the z-lab layout as each other trainer would have saved the same drafter.

The keys and names are those of SpecForge 0.2.0's configs, NeMo Automodel 0.7.0's recipes and ModelOpt 0.47.0's
exporters. Each config is built anew, so that no key of ours stands in for one of theirs.
"""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "rms_norm_eps", "vocab_size", "max_position_embeddings", "num_target_layers", "block_size"),
)
_SELECTOR = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_MODELOPT_NAMES = {"markov_head.": "", "confidence_head.proj": "confidence_proj"}


def _of(config: dict, *keys: str) -> dict:
    return {key: value for key, value in (config | config["dflash_config"]).items() if key in keys}


def _qwen3(ours: dict) -> dict:
    return _of(ours, *_SIZES) | {"model_type": "qwen3", "hidden_act": "silu", "attention_bias": False}


def _windows(ours: dict) -> dict:
    return _of(ours, "layer_types", "sliding_window", "use_sliding_window", "max_window_layers")


def _own(ours: dict) -> dict:
    return _of(ours, "mask_token_id", "target_layer_ids")


def specforge(ours: dict, tensors: dict) -> tuple[dict, dict]:
    config = _qwen3(ours) | _windows(ours) | {"rope_theta": ours["rope_theta"], "rope_scaling": None}
    if "markov_rank" not in ours:
        return config | {"architectures": ["DFlashDraftModel"], "dflash_config": _own(ours)}, tensors
    own = _own(ours) | _of(ours, "markov_rank", "markov_head_type")
    own |= {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}
    own["confidence_head_with_markov"] = tensors["confidence_head.proj.weight"].numel() > ours["hidden_size"]
    return config | {"architectures": ["DSparkDraftModel"], "dflash_config": own, "target_hidden_size": None}, tensors


def nemo(ours: dict, tensors: dict) -> tuple[dict, dict]:
    config = _qwen3(ours) | _windows(ours) | _of(ours, "rope_parameters")
    if "markov_rank" in ours:  # a copy of the target's config, with no "dflash_config"
        config |= _own(ours) | _of(ours, "markov_rank", "markov_head_type", "confidence_head_with_markov")
        config |= {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3_moe", "num_experts": 6}
        return config | {"enable_confidence_head": "confidence_head.proj.bias" in tensors}, tensors
    own = _own(ours) | _of(ours, "block_size", *_SELECTOR)
    own |= {"output_multiplier": 1.0, "final_logit_softcapping": None, "input_embedding_scale": 1.0}
    name = "Qwen3DFlash2DraftModel" if "selector_rank" in ours else "Qwen3DFlashDraftModel"
    return config | {"architectures": [name], "is_causal": False, "dflash_config": own}, tensors


def modelopt(ours: dict, tensors: dict) -> tuple[dict, dict]:
    """Its window is that of every layer, though they are listed as full."""
    config = _qwen3(ours) | {"architectures": ["DFlashDraftModel"], "rope_theta": ours["rope_theta"]}
    config |= {"rope_scaling": None, "layer_types": ["full_attention"] * ours["num_hidden_layers"]}
    own = _own(ours) | {"causal": ours["is_causal"]}
    if window := ours["sliding_window"]:
        config["sliding_window"] = window
        own |= {"use_swa": True, "swa_window_size": window}
    if "markov_rank" in ours:
        own |= _of(ours, "markov_rank", "markov_head_type") | {"projector_type": "dspark", "shift_label": True}
        own["use_confidence_head"] = "confidence_head.proj.bias" in tensors
    for our_name, theirs in _MODELOPT_NAMES.items():
        tensors = {name.replace(our_name, theirs): tensor for name, tensor in tensors.items()}
    return config | {"dflash_config": own}, tensors


def save_as(trainer, source: Path, folder: Path) -> Path:
    ours = json.loads((source / "config.json").read_text())
    config, tensors = trainer(ours, load_file(source / "model.safetensors"))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
