"""Quantised checkpoints, against the weights that they stand for."""

import json
import re
import shutil
from functools import partial
from itertools import product

import blockdraft
import pytest
import torch
from blockdraft.embedding import Embedding
from blockdraft.errors import UserError
from blockdraft.export import check_drafter, export_drafter
from blockdraft.hub import Adapted, model_folder
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from quantised_models import as_awq, as_compressed, as_gptq, compressed_config, save_compressed, save_mxfp4, save_with
from safetensors.torch import load_file, save_file
from test_target import assert_matches, edit_config, edit_tensors, load
from tiny_models import random_rows, save_official, tiny_model
from transformers import AutoModelForCausalLM

ALL = ["Linear"]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def small(family="llama", **keys):
    return tiny_model(family, **{"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256} | keys)


def scheme(targets=ALL, **weights):
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    "preset",
    [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16", "MXFP4"),
        *("W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8", "W2A16"),
    ],
)
def test_compressed_tensors_presets(preset, tmp_path):
    save_compressed(model := small(), tmp_path, {preset: ALL})
    assert_matches(tmp_path, model)


def test_each_layer_may_have_a_scheme_of_its_own(tmp_path):
    groups = {
        "attention": scheme(["re:.*self_attn.[qv]_proj"], type="float", strategy="block", block_structure=[48, 32]),
        "mixer": scheme(["re:.*linear_attn.in_proj.*"], num_bits=8, strategy="channel", symmetric=False),
        "gate": scheme(["re:.*gate_proj"], num_bits=4, group_size=32, symmetric=False),
        "down": scheme(["re:.*down_proj"], num_bits=8, group_size=64),
        "tables": scheme(["lm_head", "Embedding"], num_bits=4, group_size=16, symmetric=False),
    }
    model = small("qwen3_5", vocab_size=1100)  # more rows than are dequantised at once
    save_compressed(model, tmp_path, groups, ignore=(), kv_cache_scheme={"num_bits": 8, "type": "float"})
    assert_matches(tmp_path, model)


def test_transformers_reads_the_checkpoint_as_we_do(tmp_path):
    save_compressed(small(tie_word_embeddings=True), tmp_path, {"W4A16_ASYM": ALL})
    assert_matches(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize(
    ("config", "quantise"),
    [
        (AWQ, partial(as_awq, group_size=32)),
        (GPTQ | {"group_size": 16}, partial(as_gptq, bits=4, group_size=16, shuffled=False)),
        (GPTQ | {"group_size": 16}, partial(as_gptq, bits=4, group_size=16, shuffled=True)),
        *((compressed_config(preset), partial(as_compressed, preset=preset)) for preset in ("NVFP4A16", "MXFP4A16")),
    ],
)
def test_quantised_experts(config, quantise, tmp_path):
    """Quantisers store each expert apart."""
    model = tiny_model("qwen3_5_moe", num_hidden_layers=1, num_experts=3)
    save_official(model, tmp_path)
    tensors = {name: value for shard in tmp_path.glob("*.safetensors") for name, value in load_file(shard).items()}
    stacks = dict(model.named_parameters())
    for name in [name for name in tensors if ".experts." in name]:
        stem, expert, module = re.fullmatch(r"(.*experts)\.(\d+)\.(.*)\.weight", name).groups()
        stack = stacks[f"{stem.replace('language_model.', '')}.{module if 'down' in module else 'gate_up_proj'}"].data
        weight = stack[int(expert)] if "down" in module else stack[int(expert)].chunk(2)["up" in module]
        layer = torch.nn.Linear(*reversed(weight.shape))
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        del tensors[name]
        tensors |= {name.replace("weight", part): value.contiguous() for part, value in quantise(layer).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=config)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("stacked", [False, True])
@torch.no_grad()
def test_gemmas_experts_as_quantisers_store_them(stacked, tmp_path):
    """Apart within a module `moe`, or as stacks of packed rows."""
    model = tiny_model("gemma4_moe", num_hidden_layers=2, num_experts=2)
    model.save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if ".experts." in name]:
        stem, module = name.rsplit(".", 1)
        stack, modules = model.get_parameter(name).data, ["gate_proj", "up_proj"] if "gate" in module else [module]
        layer = torch.nn.Linear(stack.size(2), stack.size(0) * stack.size(1))
        layer.weight = torch.nn.Parameter(stack.flatten(0, 1), requires_grad=False)
        del tensors[name]
        for part, rows in as_compressed(layer, "MXFP4A16").items():
            if stacked:
                tensors[name + part.removeprefix("weight")] = rows.unflatten(0, (2, -1))
                continue
            for (expert, own), each in zip(product(range(2), modules), rows.chunk(2 * len(modules)), strict=True):
                tensors[f"{stem.replace('.experts', '.moe.experts')}.{expert}.{own}.{part}"] = each.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=compressed_config("MXFP4A16"))
    assert_matches(tmp_path, model)


def test_gpt_oss_as_it_is_released(tmp_path):
    save_mxfp4(model := tiny_model("gpt_oss"), tmp_path)
    assert_matches(tmp_path, model)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts\.0\.down_proj"):
        load(tmp_path)


_FOUR, _EIGHT = ({"num_bits": bits, "group_size": 32} for bits in (4, 8))
_MIXED = {"a": scheme(["re:.*self_attn.*"], **_EIGHT), "b": scheme(["re:.*experts.*"], **_FOUR)}


@pytest.mark.parametrize(
    ("quantisation", "packed"),
    [
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router", "lm_head"]}, True),
        (AWQ | {"modules_to_not_convert": ["mlp.shared_expert.up_proj"]}, True),
        ({"quant_method": "compressed-tensors", "config_groups": _MIXED}, True),
        ({}, False),
        (AWQ | {"modules_to_not_convert": ["mlp.experts"]}, False),
        (GPTQ | {"desc_act": True}, False),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": scheme(**_FOUR)}, "ignore": ["re:.*mlp.*"]},
            False,
        ),
    ],
)
def test_experts_are_planned_in_four_bits_where_they_stay_so(quantisation, packed, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss", "quantization_config": quantisation}))
    peak = blockdraft.plan(tmp_path, gpus="1xH200")["devices"][0]["peak_gib"]
    assert 57 + 10 < peak < 57 + 35 if packed else peak > 200


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sampled_from([2, 4, 8]), st.sampled_from([-1, 2, 16, 48]), st.integers(0, 2), st.booleans(), st.integers(5, 30)
)
def test_awq_and_gptq_of_any_shape(tmp_path_factory, bits, group_size, version, shuffled, eighths):
    """Version 0 is AWQ. Groups of 2 have zero points of 0, and those of 48 do not divide a row."""
    model = tiny_model("qwen2", num_hidden_layers=1, intermediate_size=8 * eighths, vocab_size=1040)
    if version:
        config = GPTQ | {"bits": bits, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
        quantise = partial(as_gptq, bits=bits, group_size=group_size, version=version, shuffled=shuffled)
    else:
        config, quantise = AWQ, partial(as_awq, group_size=group_size % 1000)
    save_with(model, folder := tmp_path_factory.mktemp("any"), config | {"group_size": group_size}, quantise, head=True)
    assert_matches(folder, model, [9])


def test_fp8_with_one_scale_for_each_matrix(tmp_path):
    """AutoFP8's layout, and ModelOpt's where only its own file names it."""

    def quantise(layer):
        scale = layer.weight.abs().max() / 448
        codes = (layer.weight / scale).to(torch.float8_e4m3fn)
        layer.weight.copy_(codes.float() * scale)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}

    save_with(model := small(), tmp_path, {"quant_method": "fp8", "activation_scheme": "static"}, quantise)
    assert_matches(tmp_path, model)
    edit_config(tmp_path, remove=["quantization_config"])
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_matches(tmp_path, model)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(UserError, match="W4A8_AWQ"):
        load(tmp_path)


@pytest.fixture(scope="module")
def saved_gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    model = tiny_model("qwen3")
    save_with(model, folder, GPTQ, partial(as_gptq, bits=4, group_size=32, shuffled=True), head=True)
    return folder, model


@pytest.fixture
def gptq(saved_gptq, tmp_path):
    return shutil.copytree(saved_gptq[0], tmp_path / "gptq")


UP = "model.layers.0.mlp.up_proj"


def test_the_biases_of_zeros_that_autogptq_added_are_no_obstacle(gptq, saved_gptq):
    edit_tensors(gptq, lambda tensors: tensors.update({f"{UP}.bias": torch.zeros(96)}))
    assert_matches(gptq, saved_gptq[1])


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_it_is_held_as_a_plain_checkpoint_of_the_same_weights_would_be(saved_gptq, precision, tmp_path):
    folder, model = saved_gptq
    model.save_pretrained(tmp_path)
    quantised, plain = (load(each, precision).forward(random_rows([20]))[1] for each in (folder, tmp_path))
    assert (quantised == plain).all()


def compressed(**keys):
    groups = {"group_0": scheme(num_bits=keys.pop("bits", 4), group_size=32)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | keys


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, '"bitsandbytes" is not implemented'),
        ({"quant_method": "quark"}, "quark"),
        ({"group_size": 64, "bits": 4}, "mlx"),
        (GPTQ | {"bits": 3}, '"bits" is 3, and only 2 or 4 or 8'),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "bits"),
        (GPTQ | {"dynamic": [1]}, "dynamic"),
        (GPTQ | {"group_size": 16}, "none of the group sizes"),
        (GPTQ | {"dynamic": {"+:.*": {"group_size": 40}}}, "several of the group sizes"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ, "lm_head.qweight has the shape [8, 256], but config.json implies [64, 32]"),
        (None, "whether that is AWQ or GPTQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "W4A16_AWQ"}}}, "W4A16_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(format="dense"), "dense"),
        (compressed(bits=3), "num_bits"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"v": {"apply": [{"location": "input"}]}}}), "transform_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(gptq, config, named):
    edit_config(gptq, quantization_config=config)
    with pytest.raises(UserError, match=re.escape(named)):
        load(gptq)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("qweight", lambda tensor: tensor[1:]),
        ("qweight", torch.Tensor.flatten),
        ("qweight", torch.Tensor.short),
        ("qzeros", lambda tensor: tensor[:, 1:]),
        ("qzeros", None),
        ("scales", lambda tensor: tensor[0, 0]),
        ("scales", None),
        ("g_idx", lambda tensor: tensor + 1),
        ("g_idx", lambda tensor: tensor[1:]),
        ("bias", lambda _: torch.ones(96)),
        ("pre_quant_scale", lambda _: torch.ones(64)),
    ],
)
def test_tensors_that_do_not_fit_are_named(gptq, part, change):
    def edit(tensors):
        stored = tensors.pop(f"{UP}.{part}", None)
        if change:
            tensors[f"{UP}.{part}"] = change(stored).contiguous()

    edit_tensors(gptq, edit)
    with pytest.raises(UserError, match=re.escape(f"{UP}.{part}")):
        load(gptq, layers=1)


def test_an_adapter_on_a_quantised_base(gptq, saved_gptq, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)
    model = tiny_model("qwen3")
    model.load_state_dict(saved_gptq[1].state_dict())
    torch.manual_seed(0)
    adapted = get_peft_model(model, config)
    model.lm_head.modules_to_save["default"].weight.data.mul_(1.5)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_matches(model_folder(Adapted(str(gptq), str(tmp_path / "adapter"))), adapted.merge_and_unload())


def test_codes_are_not_taken_for_the_embedding(tmp_path):
    save_compressed(small(), tmp_path, {"tables": scheme(["Embedding"], type="float", strategy="channel")})
    assert Embedding.find(tmp_path) is None


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    lines = (json.dumps({"input_ids": row, "loss_mask": [1] * len(row)}) for row in random_rows([40] * 8, 200))
    path.write_text("\n".join(lines))
    return path


TRAINING = {"steps": 2, "layers": 1, "batch_tokens": 64, "anchors": 4, "held_out": 0, "device": "cpu"}


def test_only_what_reads_the_weights_refuses_them(gptq, saved_gptq, rows, tmp_path):
    blockdraft.train(gptq, tmp_path / "run", data=rows, **TRAINING)
    drafter = tmp_path / "run/drafter"
    problems, plan = check_drafter(gptq, drafter), blockdraft.plan(gptq, data=rows, **TRAINING)
    edit_tensors(drafter, lambda tensors: tensors.update({"lm_head.weight": saved_gptq[1].lm_head.weight.data}))
    assert check_drafter(gptq, drafter) == problems

    for config in (None, {"quant_method": "bitsandbytes"}):
        edit_config(gptq, quantization_config=config)
        assert (
            blockdraft.plan(gptq, data=rows, **TRAINING)["devices"] == plan["devices"]
        )  # all hold the weights dequantised
    assert "`train` would refuse the target" in blockdraft.plan(gptq, data=rows, **TRAINING)["warnings"][-1]
    assert check_drafter(gptq, drafter) == problems
    assert export_drafter(drafter, gptq, tmp_path / "exported").launch
    with pytest.raises(UserError, match="bitsandbytes"):
        blockdraft.train(gptq, tmp_path / "other", data=rows, **TRAINING)
