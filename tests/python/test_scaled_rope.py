"""Drafters with scaled RoPE, against z-lab's `dflash` and `speculators`. tests/engines has llama.cpp."""

import json

import gguf
import pytest
import torch
from blockdraft.errors import UserError
from blockdraft.export import diagnose, export_drafter
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from dflash.model import DFlashDraftModel
from safetensors.torch import load_file
from tiny_models import random_rows, save_tiny_model, tiny_config
from zlab_drafters import (
    BLOCK_SIZE,
    MASK_TOKEN,
    REMOVED,
    ROPE_THETA,
    SCALINGS,
    edit_config,
    save_scaled_drafter,
    save_zlab_drafter,
)


@pytest.fixture(scope="module")
def saved_target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, save_tiny_model("qwen3", folder)


@pytest.fixture
def target(saved_target):
    return saved_target[0]


def assert_same_rotation(ours, theirs):
    torch.testing.assert_close(ours.rotary_emb.inv_freq.float(), theirs.rotary_emb.inv_freq, rtol=1e-6, atol=0)
    assert ours.rotary_emb.attention_scaling == pytest.approx(theirs.rotary_emb.attention_scaling)


@pytest.mark.parametrize("scaling", SCALINGS)
@torch.no_grad()
def test_the_draft_logits_are_zlabs(saved_target, tmp_path, scaling):
    (target, model), anchor = saved_target, 190
    drafter, (row,) = save_scaled_drafter(tmp_path, scaling), random_rows([200])
    rows, out = [{"input_ids": row, "loss_mask": [1] * len(row)}], tmp_path / "trace"
    trace(target, rows, out, drafter=tmp_path, anchors=[anchor], compute=Compute(device="cpu"))
    traced = load_file(out)
    hidden = drafter(
        position_ids=torch.arange(anchor + BLOCK_SIZE)[None],
        noise_embedding=model.model.embed_tokens(torch.tensor([[row[anchor], *[MASK_TOKEN] * (BLOCK_SIZE - 1)]])),
        target_hidden=traced["taps"][None, :anchor],
    )
    torch.testing.assert_close(traced["draft_logits"], model.lm_head(hidden), rtol=0, atol=1e-4)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_both_folder_formats_keep_the_scaling(target, tmp_path, scaling):
    from speculators import SpeculatorModel

    source = save_scaled_drafter(tmp_path / "source", scaling)
    there = export_drafter(tmp_path / "source", target, tmp_path / "there", "speculators").path
    assert_same_rotation(SpeculatorModel.from_pretrained(there), source)
    back = export_drafter(there, target, tmp_path / "back")
    assert_same_rotation(DFlashDraftModel.from_pretrained(back.path), source)
    assert back.launch.keys() == {"vLLM", "SGLang"}
    assert "RoPE scaling" in back.card.read_text()
    config = json.loads((back.path / "config.json").read_text())
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": config["rope_theta"]}


def test_the_spelling_of_transformers_4_means_the_same(target, tmp_path):
    save_scaled_drafter(tmp_path, "yarn")
    expected = diagnose(target, tmp_path).settings
    old = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 64}
    edit_config(tmp_path, {"rope_parameters": REMOVED, "rope_theta": ROPE_THETA, "rope_scaling": old})
    assert diagnose(target, tmp_path).settings == expected


@pytest.mark.parametrize("scaling", ["llama3", "yarn-untruncated"])
def test_gguf_has_a_table_for_what_its_keys_cannot_say(target, tmp_path, scaling):
    rotary = save_scaled_drafter(tmp_path / "source", scaling).rotary_emb
    exported = export_drafter(tmp_path / "source", target, tmp_path / "d.gguf", "gguf")
    file = gguf.GGUFReader(exported.path)
    divisors = torch.tensor(next(each.data for each in file.tensors if each.name == "rope_freqs.weight"))
    torch.testing.assert_close(ROPE_THETA ** -(torch.arange(16) / 16) / divisors, rotary.inv_freq, rtol=1e-5, atol=0)
    assert file.fields["dflash.rope.scaling.attn_factor"].contents() == pytest.approx(rotary.attention_scaling)
    assert "dflash.rope.scaling.type" not in file.fields
    assert "llama.cpp" in exported.launch

    tiny_config("qwen3_5").save_pretrained(tmp_path / "hybrid")
    with pytest.raises(UserError, match="would take the RoPE scaling"):
        export_drafter(tmp_path / "source", tmp_path / "hybrid", tmp_path / "e.gguf", "gguf")


def test_gguf_has_keys_for_the_usual_yarn(target, tmp_path):
    save_scaled_drafter(tmp_path / "source", "yarn")
    file = gguf.GGUFReader(export_drafter(tmp_path / "source", target, tmp_path / "d.gguf", "gguf").path)
    keys = {name.rpartition(".")[2]: field.contents() for name, field in file.fields.items() if ".scaling." in name}
    assert keys == {"type": "yarn", "factor": 32, "original_context_length": 64, "attn_factor": 1}


@pytest.mark.parametrize(
    ("scaling", "changes", "misreading"),
    [
        ("linear", {}, set()),
        ("yarn", {}, set()),
        ("yarn", {"rope_parameters.attn_factor": "1"}, set()),  # SGLang stops with an error
        ("llama3", {}, {"llama.cpp"}),
        ("yarn-untruncated", {}, {"llama.cpp"}),
        ("yarn-mscale", {}, {"llama.cpp"}),
        ("yarn-mscale", {"rope_parameters.mscale_all_dim": 0, "rope_parameters.mscale": 2}, {"SGLang"}),
        ("yarn-attention", {}, {"SGLang", "llama.cpp"}),
        ("yarn", {"rope_parameters.attn_factor": 0.8}, {"SGLang"}),
    ],
)
def test_check_knows_who_misreads_a_scaling(target, tmp_path, scaling, changes, misreading):
    save_scaled_drafter(tmp_path, scaling)
    edit_config(tmp_path, changes)
    diagnosis = diagnose(target, tmp_path)
    assert {problem.split()[0] for problem in diagnosis.problems} == misreading
    assert all("RoPE scaling" in problem for problem in diagnosis.problems)


def test_check_finds_a_scaling_that_was_added_after_training(target, tmp_path):
    save_zlab_drafter(tmp_path / "source")
    exported = export_drafter(tmp_path / "source", target, tmp_path / "out").path
    edit_config(exported, {"rope_scaling": SCALINGS["yarn"] | {"factor": 4}})
    diagnosis = diagnose(target, exported)
    assert [problem for problem in diagnosis.problems if "written with none" in problem]
    assert [note for note in diagnosis.notes if "reaches 256 of the target's 2,048" in note]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("factor", 0),
        ("factor", "4"),
        ("factor", 1e-60),
        ("beta_fast", -1),
        ("extrapolation_factor", 0.5),
        ("rope_type", "longrope"),
        ("original_max_position_embeddings", 0.5),
    ],
)
def test_an_impossible_scaling_is_refused(target, tmp_path, key, value):
    save_scaled_drafter(tmp_path / "source", "yarn")
    edit_config(tmp_path / "source", {f"rope_parameters.{key}": value})
    with pytest.raises(UserError, match=f"{key}|{value}|not finite"):
        export_drafter(tmp_path / "source", target, tmp_path / "out")
