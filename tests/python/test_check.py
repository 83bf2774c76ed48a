"""Each trap that lowers acceptance without an error is found, and each layout that we would misread is refused."""

import json
import shutil

import pytest
import torch
from blockdraft.cli import build_app
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.export import check_drafter, diagnose, export_drafter
from safetensors.torch import load_file
from tiny_models import save_tiny_model, tiny_config
from typer.testing import CliRunner
from zlab_drafters import MASK_TOKEN, REMOVED, edit_config, edit_tensors, save_zlab_drafter


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    save_tiny_model("qwen3", folder / "target")
    save_zlab_drafter(folder / "zlab")
    for layout in ("hf", "speculators"):
        export_drafter(folder / "zlab", folder / "target", folder / layout, layout)
    return folder


@pytest.fixture
def models(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "models")


def problems_after(models, layout, changes):
    edit_config(models / layout, changes)
    return "\n".join(check_drafter(models / "target", models / layout))


@pytest.mark.parametrize("layout", ["zlab", "hf", "speculators"])
def test_a_sound_drafter_has_no_problems(originals, layout):
    assert check_drafter(originals / "target", originals / layout) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dflash_config.target_layer_ids": [2, 0]}, "SGLang would take the tapped layers"),
        ({"dflash_config.target_layer_ids": [1, 3]}, "the target's last"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 3]}, "vLLM would take the tapped layers"),
        ({"target_layer_ids": [1, 2]}, "but dflash_config.target_layer_ids is"),
        ({"is_causal": REMOVED}, "llama.cpp would take the layers' causality"),
        ({"is_causal": REMOVED, "dflash_config.causal": False}, "SGLang would take the layers' causality"),
        ({"dflash_config.causal": True}, "is_causal is False but dflash_config.causal is True"),
        ({"rope_parameters": REMOVED}, "no rope_theta"),
        ({"rope_theta": 1e6}, "rope_theta is 1000000.0 but"),
        ({"rope_parameters.mrope_section": [8, 4, 4]}, "mrope_section"),
        ({"dflash_config.mask_token_id": 2}, "named token"),
        ({"dflash_config.mask_token_id": REMOVED, "mask_token_id": MASK_TOKEN}, "llama.cpp would take the mask"),
        ({"dflash_config.block_size": 12}, "block_size is 8 but"),
        ({"block_size": REMOVED, "sliding_window": 16}, "no block_size"),
    ],
)
def test_traps_in_another_trainers_config(models, changes, message):
    assert message in problems_after(models, "zlab", changes)


def test_no_edit_of_causality_is_advised_against_the_record_of_the_weights(models):
    assert 'add "is_causal": false' in problems_after(models, "zlab", {"is_causal": REMOVED})
    written = export_drafter(models / "zlab", models / "target", models / "mixed").path
    [problem] = check_drafter(models / "target", written)
    assert problem.endswith("Serve it there.")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dflash_config.target_layer_ids": [1, 2]}, "written with [0, 2]"),
        ({"is_causal": REMOVED, "dflash_config.causal": REMOVED}, "written with [False, False]"),
        ({"rope_theta": 1e6, "rope_parameters.rope_theta": 1e6}, "written with 500000"),
        ({"dflash_config.mask_token_id": 251}, "written with 250"),
        ({"sliding_window": 4096}, "written with [12, 0]"),
        ({"block_size": 16, "dflash_config.block_size": 16}, "written with 8"),
    ],
)
def test_our_weights_betray_an_edit_that_is_consistent_in_itself(models, changes, message):
    assert message in problems_after(models, "hf", changes)


def test_a_narrower_block_is_no_problem(models):
    assert problems_after(models, "hf", {"block_size": 4, "dflash_config.block_size": 4}) == ""


def test_vllm_makes_the_full_layers_of_a_speculators_drafter_causal(models):
    changes = {"sliding_window_non_causal": False, "transformer_layer_config.is_causal": REMOVED}
    assert "to be [True, True], not [True, False]" in problems_after(models, "speculators", changes)


def test_a_speculators_drafter_may_not_propose_more_than_its_block(models):
    changes = {"speculators_config.proposal_methods": [{"speculative_tokens": 15}]}
    assert "vLLM would take the block size" in problems_after(models, "speculators", changes)


def test_loud_failures_are_reported_but_are_not_problems(models):
    assert "speculators layout" in diagnose(models / "target", models / "speculators").engines["SGLang"]
    tiny_config("qwen2").save_pretrained(models / "target")
    diagnosis = diagnose(models / "target", models / "hf")
    assert diagnosis.problems == []
    assert ["Qwen2" in outcome for outcome in diagnosis.engines.values()] == [False, True, True]


@pytest.mark.parametrize(("mask", "message"), [(7, "ordinary text"), (200, "<turn>"), (201, None), (255, None)])
def test_the_mask_token_must_never_occur_in_a_conversation(models, mask, message):
    added = [{"id": 200, "content": "<turn>"}, {"id": 201, "content": "<spare>"}]
    tokenizer = {"added_tokens": added, "model": {"vocab": {str(index): index for index in range(200)}}}
    (models / "target/tokenizer.json").write_text(json.dumps(tokenizer))
    (models / "target/chat_template.jinja").write_text("<turn>{{ messages }}")
    problems = problems_after(models, "zlab", {"dflash_config.mask_token_id": mask})
    assert message in problems if message else not problems


@pytest.mark.parametrize(("name", "stored"), [("lm_head", "lm_head"), ("embed_tokens", "model.embed_tokens")])
def test_a_shipped_vocabulary_must_be_the_targets(models, name, stored):
    targets = load_file(models / "target/model.safetensors")[f"{stored}.weight"]
    edit_tensors(models / "speculators", {f"{name}.weight": targets.bfloat16()})
    assert problems_after(models, "speculators", {}) == ""
    edit_tensors(models / "speculators", {f"{name}.weight": targets.flip(0)})
    assert f"{name}.weight is not the target's" in problems_after(models, "speculators", {})
    with pytest.raises(UserError, match="would swap it"):
        export_drafter(models / "speculators", models / "target", models / "out")


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("zlab", {"sample_from_anchor": True}, "sample_from_anchor"),
        ("zlab", {"dflash_config.shift_label": True}, "shift_label"),
        ("zlab", {"dflash_config.projector_type": "domino"}, "domino"),
        ("zlab", {"dflash_config.attention_value_scale": 0.5}, "attention_value_scale"),
        ("zlab", {"use_swa": True}, "use_swa"),
        ("zlab", {"vocab_size": 300}, "another target"),
        ("zlab", {"dflash_config.swa_window_size": 64}, "two windows"),
        ("zlab", {"use_sliding_window": False}, "use_sliding_window"),
        ("zlab", {"use_gemma_norm": True}, "use_gemma_norm"),
        ("zlab", {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("zlab", {"rope_parameters.partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ("zlab", {"rope_parameters.rope_dim": 16}, "rope_dim"),
        ("zlab", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ("zlab", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "each layer type"),
        ("zlab", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("zlab", {"has_own_lm_head": True}, "has_own_lm_head"),
        ("zlab", {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlashLaguna"),
        ("zlab", {"model_type": "gemma4_text"}, "gemma4_text"),
        ("zlab", {"dflash_config": REMOVED}, "not a DFlash drafter"),
        ("zlab", {"dflash_config.target_layer_ids": [0, 1.5]}, "cannot hold 1.5"),
        ("zlab", {"dflash_config.mask_token_id": 7.0}, "cannot hold 7.0"),
        ("zlab", {"dflash_config.target_layer_ids": [0, 1, 2]}, "fc.weight"),
        ("zlab", {"dflash_config.mask_token_id": 2**32 + 5}, "cannot hold"),
        ("zlab", {"num_target_layers": 36}, "another target"),
        ("hf", {"blockdraft_format_version": 2}, "newer blockdraft"),
        ("speculators", {"sample_from_anchor": True}, "sample_from_anchor"),
        ("speculators", {"draft_vocab_size": 128}, "reduced draft vocabulary"),
        ("speculators", {"speculators_model_type": "eagle3"}, "eagle3"),
        ("speculators", {"aux_hidden_state_layer_ids": [0, 2]}, "taps layer -1"),
        ("speculators", {"transformer_layer_config.hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(models, layout, changes, message):
    assert message in problems_after(models, layout, changes)
    with pytest.raises(UserError, match=message):
        engine.StoredDrafter(models / layout, models / "target")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": REMOVED, "final_norm.weight": torch.ones(64)}, "lacks the tensor norm.weight"),
        ({"layers.0.self_attn.sinks": torch.ones(4)}, "unknown tensor"),
        ({"norm.weight": torch.full([64], torch.nan)}, "NaN"),
        ({"fc.weight": torch.zeros(64, 128, dtype=torch.float8_e4m3fn)}, "lacks the tensor fc.weight_scale_inv"),
        ({"lm_head.weight": torch.zeros(128, 64)}, "vocabulary of its own"),
        ({"d2t": torch.ones(256, dtype=torch.int64)}, "vocabulary of its own"),
    ],
)
def test_tensors_that_we_would_misread_are_refused(models, changes, message):
    edit_tensors(models / "zlab", changes)
    with pytest.raises(UserError, match=message):
        engine.StoredDrafter(models / "zlab", models / "target")


def test_a_learned_mask_embedding_is_refused(models):
    (models / "zlab/mask_embedding.pt").touch()
    assert "mask_embedding.pt" in problems_after(models, "zlab", {})


def test_the_wrong_folder_is_named_for_what_it_is(models):
    with pytest.raises(UserError, match="is that of a drafter"):
        check_drafter(models / "hf", models / "target")
    with pytest.raises(UserError, match="has no config"):
        check_drafter(models / "target", models)
    (models / "run.json").touch()
    with pytest.raises(UserError, match="is a run"):
        check_drafter(models, models / "hf")
    with pytest.raises(UserError, match=r"run\.json is not the record of a run"):
        check_drafter(models / "target", models)


def test_the_command_exits_1_for_problems_and_leaves_other_mistakes_to_exit_2(models):
    def check(drafter):
        arguments = ["check", "--target", str(models / "target"), "--drafter", str(drafter), "--json"]
        return CliRunner().invoke(build_app(), arguments)

    sound = check(models / "hf")
    assert (sound.exit_code, json.loads(sound.stdout)["problems"]) == (0, [])
    edit_config(models / "hf", {"is_causal": True})
    broken = check(models / "hf")
    assert broken.exit_code == 1
    assert json.loads(broken.stdout)["problems"]
    assert isinstance(check(models / "absent").exception, UserError)
