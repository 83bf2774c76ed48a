"""Tiny random transformers models of every target family, saved as checkpoints."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# Where flash-linear-attention can be imported, transformers uses it even on the CPU, where it cannot run.
sys.modules.setdefault("fla", None)

_COMMON = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {"intermediate_size": 96}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_CAPPED = {"output_multiplier": 1.5, "final_logit_softcapping": 3.0, "post_norm_eps": 1e-2}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA = {
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 32,
    "llama_4_scaling_beta": 0.1,
}
_BESIDE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
_FAMILIES = {
    "gemma4": ("gemma4_text", _DENSE | _GEMMA),
    "gemma4_moe": ("gemma4_text", _DENSE | _GEMMA | _BESIDE | _ALTERNATING),
    "gpt_oss": (
        "gpt_oss",
        _DENSE | {"head_dim": 32, "sliding_window": 40, "num_local_experts": 6, "num_experts_per_tok": 2},
    ),
    "llama": ("llama", _DENSE),
    "mistral": ("mistral", _DENSE | {"sliding_window": 3}),
    "ministral": ("ministral", _DENSE | _ALTERNATING | {"head_dim": 32, "sliding_window": 40}),
    "ministral3": ("ministral3", _DENSE | {"head_dim": 32, "rope_parameters": _GROWING_QUERIES}),
    "muse_glimmer": ("muse_glimmer_text", _DENSE | _CAPPED | {"head_dim": 32, "sliding_window": 40}),
    "qwen2": ("qwen2", _DENSE),
    "qwen3": ("qwen3", _DENSE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _DENSE | _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _DENSE | _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _EXPERTS | _HYBRID | {"shared_expert_intermediate_size": 48}),
}
FAMILIES = tuple(_FAMILIES)
LENGTHS = (1, 63, 64, 65, 1000)  # around the delta rule's chunks


def tiny_config(family: str, **overrides):
    """Four layers of width 64 and 256 tokens, unless `overrides` (keys of config.json) say otherwise."""
    model_type, keys = _FAMILIES[family]
    keys = _COMMON | keys | overrides
    if "layer_types" in keys and "layer_types" not in overrides:
        keys["layer_types"] = [keys["layer_types"][i % 4] for i in range(keys["num_hidden_layers"])]
    return AutoConfig.for_model(model_type, **keys)


def from_config(config, **options):
    """Muse Glimmer has a head only beside its vision tower."""
    if config.model_type != "muse_glimmer_text":
        return AutoModelForCausalLM.from_config(config, **options)
    whole = AutoConfig.for_model(
        "muse_glimmer", text_config=config, vision_config=_VISION, out_hidden_size=16, projector_hidden_size=16
    )
    return AutoModelForImageTextToText.from_config(whole, **options)


def stored_tensors(model):
    scalars = {name: buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")}
    return dict(model.named_parameters()) | scalars


@torch.no_grad()
def randomise(model, seed: int = 0):
    """Makes every parameter matter: transformers starts gains at 1, biases at 0 and matrices near 0."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for name, parameter in stored_tensors(model).items():
        mean, deviation = 0.0, parameter.shape[-1] ** -0.5
        if name.endswith("dt_bias"):
            mean, deviation = -3.0, 1.5
        elif name.endswith("A_log"):
            deviation = 1.0
        elif parameter.ndim == 1:
            mean, deviation = parameter.float().mean().round().item(), 0.2
        parameter.normal_(mean, deviation, generator=generator)
    return model


def tiny_model(family: str, seed: int = 0, **overrides):
    """A causal language model in fp32, in evaluation mode."""
    return randomise(from_config(tiny_config(family, **overrides)), seed).eval()


def save_tiny_model(family: str, folder: Path, seed: int = 0, **overrides):
    """Writes config.json and model.safetensors, with no tokenizer, and returns the model."""
    model = tiny_model(family, seed, **overrides)
    model.save_pretrained(folder)
    return model


def random_rows(lengths, vocabulary=256):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def reference(model, row):
    """The residual stream after every layer, side by side, and the logits."""
    streams = []
    layers = model.get_decoder().layers
    hooks = [layer.register_forward_hook(lambda _, __, out: streams.append(out[0])) for layer in layers]
    logits = model(torch.tensor([row], device=model.device), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return torch.cat(streams, 1), logits


_QUANTISED = re.compile(r"(\.(q|k|v|o|gate|up|gate_up|down|out)_proj|\.in_proj_(qkv|z))(\.weight)?$")


def _separate_experts(tensors):
    for name, stack in tensors.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, stack
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(stack):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{stem}.{expert}.{part}.weight", rows


def _quantise(weight, scale_dtype):
    """FP8 codes with a scale for each 128 x 128 block. `weight` is overwritten with the values that they stand for."""
    rows, columns = weight.shape[-2:]
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None].float(), 128, ceil_mode=True)[0]
    scales = (
        peaks / 448 * (1.01 + torch.rand(peaks.shape, generator=torch.Generator().manual_seed(0)).to(peaks.device))
    ).to(scale_dtype)
    spread = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * spread)
    return codes, scales


@torch.no_grad()
def save_official(model, folder: Path, *, stacked: bool = False, fp8_scales: torch.dtype | None = None, mtp=None):
    """Writes `model` as Qwen's releases are laid out, with the tensors `mtp` of its MTP head.

    `fp8_scales` rounds the projections of both to FP8, in place.
    """
    config = model.config.to_dict()
    tensors = stored_tensors(model) | (mtp or {})
    if not stacked and config["model_type"] != "gpt_oss":
        tensors = dict(_separate_experts(tensors))
    if fp8_scales:
        for name in list(filter(_QUANTISED.search, tensors)):
            tensors[name], tensors[f"{name}_scale_inv"] = _quantise(tensors[name], fp8_scales)
    if config["model_type"].endswith("_text"):
        tied = config.pop("tie_word_embeddings")
        config = {
            "model_type": config["model_type"].removesuffix("_text"),
            "text_config": config,
            "tie_word_embeddings": tied,
        }
        tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}
        tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(3, 3)
        tensors |= {} if mtp else {"mtp.layers.0.mlp.down_proj.weight": torch.ones(3, 3)}
    if fp8_scales:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }

    folder.mkdir(parents=True, exist_ok=True)
    shard_of = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file(
            {name: tensors[name].clone() for name in tensors if shard_of[name] == shard},
            folder / shard,
            {"format": "pt"},
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    (folder / "config.json").write_text(json.dumps(config))
