"""Exports, read back by `dflash`, `speculators` and `gguf`. tests/engines has the serving engines."""

import json
import shlex

import gguf
import pytest
import torch
from blockdraft.cli import build_app
from blockdraft.errors import UserError
from blockdraft.export import diagnose, export_drafter, write_model_card
from dflash.model import DFlashDraftModel
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tiny_models import save_tiny_model, tiny_config
from typer.testing import CliRunner
from zlab_drafters import BLOCK_SIZE, MASK_TOKEN, ROPE_THETA, TAPS, WINDOW, edit_config, edit_tensors, save_zlab_drafter

FIGURES = {
    "acceptance_length": 3.14159,
    "held_out": True,
    "steps": 1200,
    "tokens": 5_000_000,
    "acceptance_by_position": [0.8, 0.55],
}


@pytest.fixture
def drafter(tmp_path):
    save_zlab_drafter(tmp_path / "drafter")
    return tmp_path / "drafter"


@torch.no_grad()
def draft_with_zlab(folder, context=3 * WINDOW):
    model = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    hidden = model(
        position_ids=torch.arange(context + model.block_size)[None],
        noise_embedding=torch.randn(1, model.block_size, 64, generator=generator),
        target_hidden=torch.randn(1, context, len(TAPS) * 64, generator=generator),
    )
    return model.target_layer_ids, model.mask_token_id, hidden.tolist()


@pytest.mark.parametrize("causal", [False, True, None])
def test_zlab_drafts_the_same_from_our_export(target, drafter, tmp_path, causal):
    edit_config(drafter, {"is_causal": causal})
    exported = export_drafter(drafter, target, tmp_path / "out")
    assert draft_with_zlab(exported.path) == draft_with_zlab(drafter)
    tensors = load_file(exported.path / "model.safetensors")
    assert tensors.keys() == load_file(drafter / "model.safetensors").keys()
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}


def test_the_config_states_what_an_engine_might_otherwise_guess(target, drafter, tmp_path):
    config = json.loads((export_drafter(drafter, target, tmp_path / "out").path / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == ROPE_THETA
    assert config["block_size"] == config["dflash_config"]["block_size"] == BLOCK_SIZE
    assert config["is_causal"] is config["dflash_config"]["causal"] is config["sample_from_anchor"] is False
    assert config["is_neox_style"] is config["rope_is_neox_style"] is config["use_sliding_window"] is True


def test_the_speculators_layout_converts_back_unchanged(target, drafter, tmp_path):
    export_drafter(drafter, target, tmp_path / "there", "speculators")
    export_drafter(tmp_path / "there", target, tmp_path / "back")
    assert draft_with_zlab(tmp_path / "back") == draft_with_zlab(drafter)


def test_speculators_loads_its_layout(target, drafter, tmp_path):
    from speculators import SpeculatorModel

    export_drafter(drafter, target, tmp_path / "out", "speculators")
    model = SpeculatorModel.from_pretrained(tmp_path / "out")
    assert model.target_layer_ids == [tap + 1 for tap in TAPS]
    assert (model.block_size, model.mask_token_id) == (BLOCK_SIZE, MASK_TOKEN)
    assert (model.sliding_window, model.sliding_window_indices, model.sliding_window_non_causal) == (WINDOW, [0], True)
    assert model.rotary_emb.config.rope_parameters["rope_theta"] == ROPE_THETA
    targets = load_file(target / "model.safetensors")
    borrowed = {
        "embed_tokens.weight": targets["model.embed_tokens.weight"],
        "lm_head.weight": targets["lm_head.weight"],
    }
    for name, tensor in (load_file(drafter / "model.safetensors") | borrowed).items():
        assert torch.equal(model.state_dict()[name].bfloat16(), tensor.bfloat16()), name


def test_we_load_what_the_speculators_converter_writes(target, drafter, tmp_path):
    from speculators.convert.dflash.converter import DFlashConverter

    DFlashConverter().convert(drafter, tmp_path / "theirs", str(target), validate=False)
    export_drafter(tmp_path / "theirs", target, tmp_path / "back")
    assert draft_with_zlab(tmp_path / "back") == draft_with_zlab(drafter)


@pytest.mark.parametrize(("family", "sections"), [("llama", None), ("qwen3_5", [16, 0, 0, 0])])
def test_gguf_holds_the_settings_and_the_weights(drafter, tmp_path, family, sections):
    tiny_config(family).save_pretrained(tmp_path / "target")
    file = gguf.GGUFReader(export_drafter(drafter, tmp_path / "target", tmp_path / "new/d.gguf", "gguf").path)
    keys = {name.removeprefix("dflash."): field.contents() for name, field in file.fields.items()}
    assert keys["general.architecture"] == "dflash"
    assert keys["target_layers"] == [tap + 1 for tap in TAPS]
    assert (keys["block_size"], keys["rope.freq_base"], keys["attention.causal"]) == (BLOCK_SIZE, ROPE_THETA, False)
    assert (keys["attention.sliding_window"], keys["attention.sliding_window_pattern"]) == (WINDOW, [True, False])
    assert (keys["tokenizer.ggml.mask_token_id"], len(keys["tokenizer.ggml.tokens"])) == (MASK_TOKEN, 256)
    assert keys.get("rope.dimension_sections") == sections

    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).tolist() for tensor in file.tensors}
    qwen_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    own_names = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    assert stored == {
        own_names.get(name) or qwen_names.get_name(f"model.{name}", [".weight"]): tensor.tolist()
        for name, tensor in load_file(drafter / "model.safetensors").items()
    }


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"is_causal": None}, {"speculators", "gguf"}),
        ({"is_causal": True}, {"speculators"}),
        ({"is_causal": True, "layer_types": ["sliding_attention"] * 2}, set()),
        ({"dflash_config.target_layer_ids": [2, 0]}, {"hf", "speculators"}),
    ],
)
@pytest.mark.parametrize("layout", ["hf", "speculators", "gguf"])
def test_a_format_keeps_the_meaning_or_refuses(target, drafter, tmp_path, changes, refused, layout):
    edit_config(drafter, changes)
    if layout in refused:
        with pytest.raises(UserError, match="would change this drafter"):
            export_drafter(drafter, target, tmp_path / "new/out", layout)
        assert list(tmp_path.iterdir()) == [drafter]
        return
    exported = export_drafter(drafter, target, tmp_path / "out", layout)
    assert exported.launch
    if layout != "gguf":
        assert diagnose(target, exported.path).settings == diagnose(target, drafter).settings


def test_nothing_is_overwritten_unasked_and_the_inputs_never(target, drafter, tmp_path):
    export_drafter(drafter, target, tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        export_drafter(drafter, target, tmp_path / "out", "speculators")
    export_drafter(drafter, target, tmp_path / "out", "speculators", overwrite=True)
    assert "speculators_config" in (tmp_path / "out/config.json").read_text()
    for out in (drafter, target):
        with pytest.raises(UserError, match="this export reads"):
            export_drafter(drafter, target, out, overwrite=True)
    with pytest.raises(UserError, match="this export reads"):
        export_drafter(drafter, target, drafter / "model.safetensors", "gguf", overwrite=True)
    assert export_drafter(drafter, target, drafter, "gguf").path == drafter / "drafter.gguf"


@pytest.mark.parametrize(
    ("layout", "engines"), [("hf", ["vLLM", "SGLang"]), ("speculators", ["vLLM"]), ("gguf", ["llama.cpp"])]
)
def test_the_figures_follow_the_drafter_into_each_card(target, drafter, tmp_path, layout, engines):
    write_model_card(drafter, target, FIGURES)
    exported = export_drafter(drafter, target, tmp_path / "out", layout)
    card = ModelCard.load(exported.card)
    assert "dflash" in card.data.tags
    assert all(text in card.text for text in ("held-out prompts | 3.14 |", "| 80%, 55% |", "| 5,000,000 |"))
    assert list(exported.launch) == [name for name in ("vLLM", "SGLang", "llama.cpp") if f"{name}:" in card.text]
    assert list(exported.launch) == engines


@pytest.mark.parametrize("card", ["# Someone's card", "---\nblockdraft: {steps: many}\n---\n", "---\n[\n---\n"])
def test_no_figures_are_taken_from_another_card(target, drafter, tmp_path, card):
    (drafter / "README.md").write_text(card)
    assert "None came with" in export_drafter(drafter, target, tmp_path / "out").card.read_text()


def test_the_command_prints_launch_lines_that_a_shell_can_read(target, drafter, tmp_path):
    out = tmp_path / "it's here"
    result = CliRunner().invoke(build_app(), ["export", str(drafter), f"--target={target}", f"--out={out}", "--json"])
    *command, speculation = shlex.split(json.loads(result.stdout)["launch"]["vLLM"])
    assert command == ["vllm", "serve", str(target), "--speculative-config"]
    assert json.loads(speculation) == {"method": "dflash", "model": str(out), "num_speculative_tokens": BLOCK_SIZE - 1}


def test_a_tied_target_lends_its_embedding_as_the_head(drafter, tmp_path):
    from speculators import SpeculatorModel

    tied = save_tiny_model("qwen3", tmp_path / "tied", tie_word_embeddings=True)
    embedding = tied.lm_head.weight.detach().bfloat16()
    edit_tensors(drafter, {"lm_head.weight": embedding})
    out = export_drafter(drafter, tmp_path / "tied", tmp_path / "out", "speculators").path
    loaded = SpeculatorModel.from_pretrained(out).state_dict()
    assert all(torch.equal(loaded[f"{name}.weight"].bfloat16(), embedding) for name in ("embed_tokens", "lm_head"))
