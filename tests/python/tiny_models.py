"""Tiny random transformers models of every target family, saved as checkpoints."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
_HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_FAMILIES = {
    "llama": ("llama", _DENSE),
    "qwen2": ("qwen2", _DENSE),
    "qwen3": ("qwen3", _DENSE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _DENSE | _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _DENSE | _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _EXPERTS | _HYBRID | {"shared_expert_intermediate_size": 48}),
}
FAMILIES = tuple(_FAMILIES)


def tiny_config(family: str, **overrides):
    """Four layers of width 64 and 256 tokens, unless `overrides` (keys of config.json) say otherwise."""
    model_type, keys = _FAMILIES[family]
    keys = _COMMON | keys | overrides
    if "layer_types" in keys and "layer_types" not in overrides:
        keys["layer_types"] = [keys["layer_types"][i % 4] for i in range(keys["num_hidden_layers"])]
    return AutoConfig.for_model(model_type, **keys)


@torch.no_grad()
def randomise(model, seed: int = 0):
    """Makes every parameter matter: transformers starts gains at 1, biases at 0 and matrices near 0."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, parameter in model.named_parameters():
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
    return randomise(AutoModelForCausalLM.from_config(tiny_config(family, **overrides)), seed).eval()


def save_tiny_model(family: str, folder: Path, seed: int = 0, **overrides):
    """Writes config.json and model.safetensors, with no tokenizer, and returns the model."""
    model = tiny_model(family, seed, **overrides)
    model.save_pretrained(folder)
    return model
