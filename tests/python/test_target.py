"""Targets against transformers, in fp32."""

import json
import os
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from huggingface_hub.utils import filter_repo_objects, tqdm
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import (
    FAMILIES,
    LENGTHS,
    from_config,
    random_rows,
    randomise,
    reference,
    save_official,
    save_tiny_model,
    stored_tensors,
    tiny_config,
    tiny_model,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOLERANCE = 1e-4


def load(folder, precision="fp32", **options):
    return engine.Target(folder, engine.Backend("cpu", precision, "auto", None), **options)


def error(actual, expected):
    """The worst token's relative error."""
    return ((torch.as_tensor(actual) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def assert_matches(folder, model, lengths=(70, 9)):
    rows = random_rows(lengths, model.config.get_text_config().vocab_size)
    taps, logits = load(folder).forward(rows, range(len(model.get_decoder().layers)))
    expected_taps, expected_logits = map(torch.cat, zip(*(reference(model, row) for row in rows), strict=True))
    assert error(taps, expected_taps) < TOLERANCE
    assert error(logits, expected_logits) < TOLERANCE


def edit_config(folder, remove=(), **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove} | keys))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny_model("qwen3_5", folder)
    return folder


@pytest.fixture
def copy(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "model")


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers_packed_and_alone(family, tmp_path):
    model = save_tiny_model(family, tmp_path)
    target = load(tmp_path)
    rows = random_rows(LENGTHS)
    packed = [torch.as_tensor(part).split(LENGTHS) for part in target.forward(rows, range(4))]
    for row, *together in zip(rows, *packed, strict=True):
        alone = target.forward([row], range(4))
        for expected, *actual in zip(reference(model, row), together, alone, strict=True):
            assert max(error(values, expected) for values in actual) < TOLERANCE, f"{len(row)} tokens"


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers_token_by_token(family, tmp_path):
    model = save_tiny_model(family, tmp_path)
    (row,) = random_rows([1000])
    expected_taps, expected_logits = reference(model, row)
    for prompt, length in ((1, 1000), (2, 5), (63, 68), (64, 68), (65, 68)):
        taps, logits = load(tmp_path).forward_by_token(row[:length], range(4), prompt)
        assert error(taps, expected_taps[:length]) < TOLERANCE, f"after {prompt} tokens"
        assert error(logits, expected_logits[prompt - 1 : length]) < TOLERANCE, f"after {prompt} tokens"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma4", {"attention_k_eq_v": False, "attention_bias": True, "final_logit_softcapping": None}),
        ("gemma4", {"tie_word_embeddings": False, "num_hidden_layers": 7, "layer_types": None, "hidden_size": 48}),
        ("gpt_oss", {"attention_bias": False, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 24}),
        ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1, "rms_norm_eps": 0.01}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_5", {"tie_word_embeddings": True, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}}),
    ],
)
def test_config_options(family, keys, tmp_path):
    assert_matches(tmp_path, save_tiny_model(family, tmp_path, **keys))


_TRAINED = {"original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("llama", {"rope_type": "default"}),
        ("llama", {"rope_type": "linear", "factor": 4.0}),
        ("llama", {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _TRAINED),
        ("qwen2", {"rope_type": "yarn", "factor": 16.0} | _TRAINED),
        ("qwen3", {"rope_type": "yarn", "factor": 16.0, "beta_fast": 8.0, "truncate": False} | _TRAINED),
        ("qwen3", {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5} | _TRAINED),
        ("qwen3_5", {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.5} | _TRAINED),
    ],
)
def test_rope_in_both_spellings(family, scaling, tmp_path):
    model = save_tiny_model(family, tmp_path, num_hidden_layers=2, rope_parameters=scaling | {"rope_theta": 500.0})
    assert_matches(tmp_path, model, [300])
    older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    edit_config(
        tmp_path,
        remove=("rope_parameters", "dtype"),
        torch_dtype="float32",
        rope_theta=500,
        rope_scaling=None if older == {"type": "default"} else older,
    )
    assert_matches(tmp_path, model, [300])


@pytest.mark.parametrize(("family", "as_released"), [("mistral", True), ("mistral", False), ("ministral3", True)])
def test_mistral_3_beside_its_vision_tower(family, as_released, tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3", text_config=tiny_config(family), vision_config=vision, tie_word_embeddings=False
    )
    model = randomise(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path, save_original_format=as_released)
    assert ("language_model.lm_head.weight" in load_file(tmp_path / "model.safetensors")) == as_released
    assert_matches(tmp_path, model)
    if family == "mistral":
        keys = json.loads((tmp_path / "config.json").read_text())["text_config"]
        edit_config(tmp_path, text_config={key: value for key, value in keys.items() if key != "model_type"})
        assert_matches(tmp_path, model)
    edit_config(tmp_path, text_config={"model_type": "mistral4"})
    with pytest.raises(UserError, match="mistral4"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma_as_it_is_released(model_type, tmp_path):
    """With towers for images and sound, and the keys that transformers turns into `per_layer_config`."""
    keys = tiny_config("gemma4").to_dict()
    for key in ("per_layer_config", "model_type"):
        del keys[key]
    keys |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    model = randomise(from_config(AutoConfig.for_model(f"{model_type}_text", **keys))).eval()
    tensors = {name.replace("model.", "model.language_model."): each for name, each in stored_tensors(model).items()}
    towers = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
    save_file(tensors | {f"model.{name}.weight": torch.ones(2) for name in towers}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": keys}))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"01": {"sliding_window": 9}}}, "own .sliding_window"),
        ("gemma4", {"per_layer_config": {"01": {"head_dim": 8}}}, "different heads"),
        ("gemma4", {"rope_parameters": {"rope_theta": 10}}, "rope_theta"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
    ],
)
def test_what_a_family_has_and_we_lack_is_refused_by_name(family, keys, named, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **keys)
    with pytest.raises(UserError, match=named):
        engine.target_config(tmp_path)


def test_layer_types_follow_from_the_interval(tmp_path):
    model = save_tiny_model("qwen3_5", tmp_path, layer_types=["linear_attention", "full_attention"] * 2)
    edit_config(tmp_path, remove=["layer_types"], full_attention_interval=2)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("stacked", [False, True])
def test_official_layout(family, stacked, tmp_path):
    model = tiny_model(family, tie_word_embeddings=stacked)
    save_official(model, tmp_path, stacked=stacked)
    assert_matches(tmp_path, model)


def test_transformers_reads_the_official_layout_as_we_write_it(tmp_path):
    save_official(tiny_model("qwen3_5_moe"), tmp_path, stacked=True)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "stacked", "scales"),
    [
        ("qwen3", False, torch.float32),
        ("qwen3_5", False, torch.bfloat16),
        ("qwen3_5_moe", False, torch.float16),
        ("qwen3_5_moe", True, torch.bfloat16),
    ],
)
def test_fp8_checkpoint_is_dequantised_on_the_cpu(family, stacked, scales, tmp_path):
    widths = {"moe_intermediate_size": 128} if "moe" in family else {"intermediate_size": 300}
    model = tiny_model(family, hidden_size=192, num_hidden_layers=2, **widths)
    save_official(model, tmp_path, stacked=stacked, fp8_scales=scales)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_half_precision(dtype, tmp_path):
    model = tiny_model("qwen3")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(tmp_path, model.float())


def test_bf16_stays_near_fp32(hybrid):
    rows = random_rows([100])
    bf16, fp32 = (torch.as_tensor(load(hybrid, precision).forward(rows)[1]) for precision in ("bf16", "fp32"))
    assert 0 < (bf16 - fp32).norm() / fp32.norm() < 0.05


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 80), min_size=1, max_size=5), st.integers(1, 70))
def test_rows_never_see_each_other(hybrid, others, length):
    target = load(hybrid)
    row, rows = random_rows([length])[0], random_rows(others)
    begin = sum(others[:2])
    packed = target.forward([*rows[:2], row, *rows[2:]])[1][begin : begin + length]
    assert error(packed, torch.as_tensor(target.forward([row])[1])) < TOLERANCE


def test_layers_past_the_last_tap_need_not_load(hybrid):
    rows = random_rows([20])
    progress = []
    taps, logits = load(hybrid, layers=2, progress=lambda *step: progress.append(step)).forward(rows, [1, 0], False)
    every = torch.as_tensor(load(hybrid).forward(rows, [0, 1])[0])
    assert logits is None
    assert torch.equal(torch.as_tensor(taps), every.roll(64, 1))
    assert progress == [("Loading the target", done, 3) for done in range(4)]


def test_stop_tokens_come_from_both_configs(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [7, 2], "pad_token_id": 9}')
    config = engine.target_config(copy)
    assert config["stop_tokens"] == [2, 7]
    assert sorted(config["named_tokens"]) == [1, 2, 7, 9]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "gemma3"}, "gemma3"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers"),
        ({"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"linear_num_value_heads": 5}, "linear_num_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_size": -64}, "hidden_size"),
        ({"intermediate_size": 128}, "model.layers.0.mlp.gate_proj.weight has the shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy, keys, named):
    edit_config(copy, **keys)
    with pytest.raises(UserError, match=re.escape(named)):
        load(copy)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.pop("model.layers.3.linear_attn.A_log"), "model.layers.3.linear_attn.A_log"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}), "up_proj.bias"),
        (lambda tensors: tensors.update({"model.layers.1.self_attn.k_bias": torch.ones(64)}), "k_bias"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "quantisation"),
        (
            lambda tensors: tensors.update({"lm_head.weight": torch.ones(256, 64).to(torch.float8_e4m3fn)}),
            "lm_head.weight_scale_inv",
        ),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(copy, change, named):
    edit_tensors(copy, change)
    with pytest.raises(UserError, match=re.escape(named)):
        load(copy, layers=1)


def test_missing_and_cut_off_shards_are_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    whole = shard.read_bytes()
    for size in (len(whole) - 1, 100, 0):
        shard.write_bytes(whole[:size])
        with pytest.raises(UserError, match=f"{shard.name}.*cut off"):
            load(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        load(tmp_path)


def test_tokens_and_taps_out_of_range_are_named(hybrid):
    with pytest.raises(UserError, match="token id 256"):
        load(hybrid).forward([[1, 256]])
    with pytest.raises(UserError, match="Layer 4"):
        load(hybrid).forward([[1]], [4])


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("Qwen/Qwen3-0.6B", marks=pytest.mark.long),
        pytest.param("Qwen/Qwen3.5-0.8B", marks=pytest.mark.long),
    ],
)
def test_real_checkpoint(name):
    try:
        folder = model_folder(name)
    except UserError as refusal:
        if os.environ.get("CI") == "true" and "SmolLM2" in name:
            raise  # or CI could pass without ever loading real weights
        pytest.skip(str(refusal))
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def test_a_download_draws_no_bar_into_a_log(monkeypatch, tmp_path, capsys):
    def download(*_, **__):
        list(tqdm(["config.json"]))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model_folder("some/model")
    assert capsys.readouterr().err == ""


def test_shards_of_any_name_are_downloaded_and_no_second_copy(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.snapshot_download", download := Mock(return_value=tmp_path))
    model_folder("some/model")
    shards = ["layers-0.safetensors", "outside.safetensors", "model-00001-of-00002.safetensors"]
    files = [*shards, "pytorch_model.bin", "consolidated.safetensors", "original/model.safetensors"]
    patterns = {key: download.call_args.kwargs[key] for key in ("allow_patterns", "ignore_patterns")}
    assert list(filter_repo_objects(files, **patterns)) == shards
