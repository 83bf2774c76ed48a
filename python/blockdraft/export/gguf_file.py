"""A drafter as llama.cpp's `dflash` architecture."""

import json
from pathlib import Path
from typing import Any

from blockdraft.export.rope import fits_gguf_keys, yarn_growth
from blockdraft.export.stored import Json, Settings, StoredDrafter, Target
from blockdraft.model_files import read_json

# The GGUF name of each module, without its layer's prefix. A variant's record names those that it adds.
_BACKBONE_TENSORS = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_SCALE_KEYS = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write_gguf(path: Path, zlab: Path, source: StoredDrafter) -> None:
    """`zlab` is `source` as the engine wrote it. Matrices stay bf16, and the rest becomes fp32 as ggml needs."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config, settings, target = read_json(zlab / "config.json"), source.settings, source.target
    writer = gguf.GGUFWriter(path, "dflash")
    writer.add_name(f"{Path(target.name).name} DFlash")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, settings, target)
    if settings.rope_scaling:
        _add_rope_scaling(writer, settings, source.rope_frequencies())
    _add_vocabulary(writer, config["vocab_size"], target)
    writer.add_mask_token_id(settings.mask_token)
    tensors = load_file(zlab / "model.safetensors")
    if settings.draft_vocabulary:  # llama.cpp takes the tokens themselves, and not their offsets
        del tensors["t2d"]
        writer.add_tensor("d2t", (tensors.pop("d2t") + torch.arange(settings.draft_vocabulary)).numpy())
    for name, tensor in tensors.items():
        gguf_name = _gguf_name(name, settings.variant.gguf_tensors)
        if tensor.ndim != 2:
            writer.add_tensor(gguf_name, tensor.float().numpy())
        else:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(gguf_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gguf_name(name: str, variant_tensors: dict[str, str]) -> str:
    module = name.removesuffix(".weight").removesuffix(".bias")
    suffix = ".weight" if module.endswith("codebook") else name.removeprefix(module)
    names = _BACKBONE_TENSORS | variant_tensors
    if not module.startswith("layers."):
        return names[module] + suffix
    _, layer, part = module.split(".", 2)
    return f"blk.{layer}.{names[part]}{suffix}"


def _add_shape(writer: Any, config: Json, settings: Settings, target: Target) -> None:
    from blockdraft.engine import engine

    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(settings.rope_theta)
    writer.add_causal_attention(all(settings.causal))
    writer.add_uint32("dflash.block_size", settings.block_size)
    writer.add_array("dflash.target_layers", [tap + engine.HIDDEN_STATE_OFFSET for tap in settings.taps])
    for key, config_key in settings.variant.gguf_keys:
        add = writer.add_bool if isinstance(config[config_key], bool) else writer.add_uint32
        add(f"dflash.{key}", config[config_key])
    for key, value in settings.scales.items():
        writer.add_float32(f"dflash.{_SCALE_KEYS[key]}", value)
    if any(settings.windows):
        writer.add_sliding_window(max(settings.windows))
        writer.add_sliding_window_pattern([window > 0 for window in settings.windows])
    if target.has_mrope:  # its positions have four parts, and the drafter's RoPE uses the first
        writer.add_rope_dimension_sections([config["head_dim"] // 2, 0, 0, 0])


def _add_rope_scaling(writer: Any, settings: Settings, frequencies: list[float]) -> None:
    import gguf
    import numpy as np

    scaling = settings.rope_scaling
    attention_factor = scaling.get("attention_factor", 1.0)
    if fits_gguf_keys(settings):
        writer.add_rope_scaling_type(gguf.RopeScalingType(settings.rope_type))
        writer.add_rope_scaling_factor(scaling["factor"])
        if settings.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
            attention_factor /= yarn_growth(scaling["factor"])  # llama.cpp applies that much itself
    else:  # it divides the plain frequencies by these
        plain = settings.rope_theta ** -(np.arange(len(frequencies)) / len(frequencies))
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).astype(np.float32))
    writer.add_rope_scaling_attn_factors(attention_factor)


def _add_vocabulary(writer: Any, size: int, target: Target) -> None:
    """llama.cpp tokenises with the target's file. The drafter's needs a vocabulary for its size and its mask id."""
    import gguf

    path = target.folder / "tokenizer.json"
    tokenizer = read_json(path) if path.is_file() else {}
    model = tokenizer.get("model", {})
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(size)]
    known = {}
    if model.get("type") == "BPE":
        known = {index: (text, gguf.TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    tokens = [known.get(index, unused) for index, unused in enumerate(tokens)]

    splitter = json.dumps(tokenizer.get("pre_tokenizer"))
    byte_level = "ByteLevel" in splitter and bool(model.get("merges"))
    writer.add_tokenizer_model("gpt2" if byte_level else "llama")
    writer.add_tokenizer_pre(_splitter_name(target.family, splitter) if byte_level else "default")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    if tokenizer:
        kinds = ("bos", "eos", "unk", "pad")
        gguf.SpecialVocab(target.folder, byte_level, kinds, size).add_to_gguf(writer, quiet=True)


def _splitter_name(family: str, splitter: str) -> str:
    if family.startswith("qwen"):
        return "qwen35" if family.startswith("qwen3_5") else "qwen2"
    return "smollm" if "Digits" in splitter else "llama-bpe"
