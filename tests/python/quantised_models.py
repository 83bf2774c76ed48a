"""Checkpoints that compressed-tensors writes, and a writer of AWQ's and GPTQ's layouts for the quick tests."""

import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model

Tensors = dict[str, torch.Tensor]


def linear_layers(model) -> dict[str, torch.nn.Linear]:
    return {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}


@torch.no_grad()
def save_compressed(model, folder: Path, groups: dict, ignore=("lm_head",), **options) -> None:
    """`groups` are the config's. The weights of `model` become what compressed-tensors rounds them to."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    quantised = copy.deepcopy(model)
    apply_quantization_config(quantised, QuantizationConfig(config_groups=groups, ignore=list(ignore), **options))
    for name, module in quantised.named_modules():
        if hasattr(module, "weight_scale"):
            model.get_submodule(name).weight.copy_(_calibrate(module))
    compressor = ModelCompressor.from_pretrained_model(quantised)
    compressor.compress_model(quantised)
    quantised.save_pretrained(folder)
    compressor.update_config(folder)


def compressed_config(preset: str) -> dict:
    from compressed_tensors.quantization import preset_name_to_scheme

    weights = preset_name_to_scheme(preset, ["Linear"]).weights.model_dump(mode="json")
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def as_compressed(layer: torch.nn.Linear, preset: str) -> Tensors:
    """One layer, which compressed-tensors quantises as part of a model."""
    rows, columns = layer.weight.shape
    sizes = {"hidden_size": columns, "intermediate_size": rows, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = tiny_model("llama", num_hidden_layers=1, **sizes)
    own = model.get_parameter("model.layers.0.mlp.up_proj.weight")
    own.data.copy_(layer.weight)
    with tempfile.TemporaryDirectory() as folder:
        save_compressed(model, Path(folder), {preset: ["re:.*up_proj"]})
        tensors = load_file(Path(folder, "model.safetensors"))
    layer.weight.copy_(own.data)
    return {name.rpartition(".")[2]: each.clone() for name, each in tensors.items() if "up_proj" in name}


def _calibrate(module) -> torch.Tensor:
    """By the least and the greatest weight under each scale. Returns the rounded weight."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = module.quantization_scheme.weights, module.weight
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": scheme.block_structure}
    size = tuple(block.get(scheme.strategy, (1, scheme.group_size)))
    low, high = (sign * torch.max_pool2d(sign * weight[None], size, ceil_mode=True)[0] for sign in (-1, 1))
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    overall = getattr(module, "weight_global_scale", None)
    scale, zero = calculate_qparams(low, high, scheme, overall)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
    for name, parameter in module.named_parameters():
        if name.startswith("input_") and name.endswith("scale"):
            parameter.fill_(1)
    return fake_quantize(weight, scale, zero, scheme, global_scale=overall)


@torch.no_grad()
def save_mxfp4(model, folder: Path) -> None:
    """Writes gpt-oss as it is released. Its experts become what transformers reads from random codes and scales."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {name: each.cpu() for name, each in model.named_parameters()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape, exponent = (experts, rows, columns // 32), 127 - (9 * columns).bit_length() // 2
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8, generator=generator)
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def save_with(model, folder: Path, config: dict, quantise: Callable[[torch.nn.Linear], Tensors], head=False) -> None:
    """`quantise` returns the tensors that stand for a layer's weight, and sets the weight to what they mean."""
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, layer in linear_layers(model).items():
        if head or name != "lm_head":
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in quantise(layer).items()}
    save_file(tensors, folder / "model.safetensors")
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | {"quantization_config": config}))


def round_to_integers(layer, bits: int, groups: torch.Tensor):
    """Codes [out, in], and zero points and scales [out, groups]. `groups` has the group of each input."""
    weight, top = layer.weight, 2**bits - 1
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    scales = ((high - low).clamp(min=1e-3) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return codes.long(), zeros.long(), scales


def _words(codes: torch.Tensor, bits: int, order=None) -> torch.Tensor:
    """Packs each row. A code of -1 borrows from its neighbour."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    return (codes[..., order or slice(None)] * 2 ** torch.arange(0, 32, bits)).sum(-1).int()


def as_awq(layer, group_size: int) -> Tensors:
    codes, zeros, scales = round_to_integers(layer, 4, torch.arange(layer.in_features) // group_size)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}


def as_gptq(layer, bits: int, group_size: int, *, version: int = 1, shuffled: bool = False) -> Tensors:
    inputs = layer.in_features
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(inputs)
    groups = order // (inputs if group_size < 0 else group_size)
    codes, zeros, scales = round_to_integers(layer, bits, groups)
    stored = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(version == 1), bits), "scales": scales.T}
    return stored | ({"g_idx": groups.int()} if shuffled else {})
