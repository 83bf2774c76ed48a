"""Checkpoints that AutoAWQ, AutoRound and ModelOpt write, against what those packages compute from them."""

import importlib
import importlib.util
import sys
from types import ModuleType

import pytest
import torch
from quantised_models import linear_layers, round_to_integers, save_with
from safetensors.torch import load_file
from test_target import assert_matches, edit_config
from tiny_models import random_rows, tiny_model

pytestmark = pytest.mark.long


def small():
    return tiny_model("llama", num_hidden_layers=2, hidden_size=128, intermediate_size=256)


def weight_of(quantised, inputs):
    return quantised(torch.eye(inputs)[None])[0].T


def test_autoawq(tmp_path, monkeypatch):
    package = ModuleType("awq")  # its own __init__ imports models that need transformers 4
    package.__path__ = importlib.util.find_spec("awq").submodule_search_locations
    monkeypatch.setitem(sys.modules, "awq", package)
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def quantise(layer):
        _, zeros, scales = round_to_integers(layer, 4, torch.arange(layer.in_features) // 64)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        layer.weight.copy_(gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T)
        return packed.state_dict()

    save_with(model := small(), tmp_path, {"quant_method": "awq", "group_size": 64, "version": "gemm"}, quantise)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("layout", "module"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")])
def test_autorounds_gptq(bits, layout, module, tmp_path):
    layer_type = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear

    def quantise(layer):
        _, zeros, scales = round_to_integers(layer, bits, torch.arange(layer.in_features) // 64)
        packed = layer_type(bits, 64, layer.in_features, layer.out_features, False)
        packed.device = "cpu"
        packed.pack(layer, scales, zeros, device="cpu")
        stored = packed.state_dict()
        layer.weight.copy_(weight_of(packed.float(), layer.in_features))
        return stored

    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "checkpoint_format": layout}
    save_with(model := small(), tmp_path, config, quantise)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "recipe",
    [
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "NVFP4_DEFAULT_CFG",
        "MXFP8_DEFAULT_CFG",
        "W4A8_MXFP4_FP8_CFG",
    ],
)
@torch.no_grad()
def test_modelopt(recipe, tmp_path):
    from modelopt.torch import export, quantization

    quantised, model = small(), small()
    quantised.config.architectures = ["LlamaForCausalLM"]
    tokens = torch.tensor(random_rows([30]))
    quantization.quantize(quantised, getattr(quantization, recipe), lambda each: each(tokens))
    export.export_hf_checkpoint(quantised, export_dir=tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name, layer in linear_layers(model).items():
        if f"{name}.weight_scale" in stored:
            parts = (stored.get(f"{name}.weight{end}") for end in ("", "_scale", "_scale_2"))
            weight = _dequantised_by_modelopt(recipe, layer.weight.shape, *parts)
            assert 0 < (weight - layer.weight).norm() / weight.norm() < 0.2
            layer.weight.copy_(weight)
    assert_matches(tmp_path, model)
    edit_config(tmp_path, remove=["quantization_config"])  # earlier releases wrote only hf_quant_config.json
    assert_matches(tmp_path, model)


def _dequantised_by_modelopt(recipe, shape, codes, scale, second_scale):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    if recipe.startswith("FP8"):
        return from_quantized_weight(codes, scale.view(-1, 1), "fp8", torch.float32)
    kind = next(kind for kind in ("NVFP4", "MXFP8", "MXFP4") if kind in recipe)
    tensor = getattr(qtensor, f"{kind}QTensor")(shape, torch.float32, codes)
    block = {-1: 16 if kind == "NVFP4" else 32}
    scale = scale.view(-1, 1) if kind == "MXFP4" else scale
    return tensor.dequantize(torch.float32, scale=scale, double_scale=second_scale, block_sizes=block).view(shape)
