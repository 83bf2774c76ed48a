"""Drafters as other trainers publish them, and drafters for the base of a fine-tune."""

import json
import re
import shutil

import blockdraft
import gguf
import pytest
import torch
from blockdraft.errors import UserError
from blockdraft.export import diagnose, export_drafter
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from published_drafters import modelopt, nemo, save_as, specforge
from safetensors.torch import load_file
from speculators import SpeculatorModel
from tiny_models import random_rows, randomise, save_tiny_model, tiny_model
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel
from variant_drafters import save_variant
from zlab_drafters import MASK_TOKEN, REMOVED, TAPS, edit_config, edit_tensors, save_zlab_drafter

(ROW,) = random_rows([30], 200)
ANCHOR = 20
TRAINING = {"steps": 1, "batch_tokens": 64, "anchors": 4, "accumulate": 1, "held_out": 0, "device": "cpu"}
CONFIDENCE = "confidence_head.proj"
DRAFTED = torch.arange(1, 250, 3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target, and drafters for it in the z-lab layout as blockdraft writes it."""
    folder = tmp_path_factory.mktemp("models")
    save_tiny_model("qwen3", target := folder / "target")
    sliding = {"layer_types": ["sliding_attention"] * 2}
    for name, keys in {
        "dflash": {"is_causal": None},
        "sliding": sliding,
        "causal": sliding | {"is_causal": True},
    }.items():
        save_zlab_drafter(folder / "source", **keys)
        export_drafter(folder / "source", target, folder / name)
    for arch in ("dflash2", "dspark"):
        save_variant(arch, folder / f"source-{arch}", target)
        export_drafter(folder / f"source-{arch}", target, folder / arch)
    (folder / "rows.jsonl").write_text(json.dumps({"input_ids": ROW, "loss_mask": [1] * len(ROW)}))
    return folder


def traced(target, drafter, out):
    row = {"input_ids": ROW, "loss_mask": [1] * len(ROW)}
    trace(target, [row], out / "trace", drafter=drafter, anchors=[ANCHOR], compute=Compute(device="cpu"))
    return {name: tensor.clone() for name, tensor in load_file(out / "trace").items()}


def exported(drafter, target, out, layout="hf"):
    export_drafter(drafter, target, out, layout)
    return json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")


def warm_started(models, drafter, out, target=None, **settings):
    """The weights after one step that is too small to change them."""
    settings |= TRAINING | {"init": drafter, "data": models / "rows.jsonl", "lr": 1e-12}
    blockdraft.train(target or models / "target", out, **settings)
    return load_file(out / "drafter/model.safetensors")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        *((specforge, name) for name in ("dflash", "dspark")),
        *((nemo, name) for name in ("sliding", "dflash2", "dspark")),
        *((modelopt, name) for name in ("sliding", "causal", "dspark")),
    ],
)
def test_each_trainers_spelling_means_the_same_drafter(models, trainer, name, tmp_path):
    theirs = save_as(trainer, models / name, tmp_path / "theirs")
    config, tensors = exported(theirs, models / "target", tmp_path / "ours")
    assert config == json.loads((models / name / "config.json").read_text())
    assert_same(tensors, load_file(models / name / "model.safetensors"))
    assert_same(warm_started(models, theirs, tmp_path / "run"), tensors)


@pytest.mark.parametrize(
    ("trainer", "name", "engine", "verdict"),
    [
        (specforge, "dspark", "vLLM", "reads the config"),
        (nemo, "dflash2", "vLLM", "does not know the architecture"),
        (modelopt, "sliding", "vLLM", "reads the config"),
        (modelopt, "sliding", "SGLang", "misreads"),
        (modelopt, "dspark", "SGLang", "misreads"),
    ],
)
def test_check_knows_which_spellings_an_engine_reads(models, trainer, name, engine, verdict, tmp_path):
    assert verdict in diagnose(models / "target", save_as(trainer, models / name, tmp_path / "d")).engines[engine]


@torch.no_grad()
def test_metas_drafter_computes_what_transformers_does(models, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "block_size": 8}
    config = MuseGlimmerAssistantConfig(mask_token_id=MASK_TOKEN, target_layer_ids=TAPS, **sizes)
    (theirs := randomise(MuseGlimmerAssistantModel(config)).eval()).save_pretrained(tmp_path / "d")
    edit_config(tmp_path / "d", {"layer_types": REMOVED, "rope_parameters": REMOVED, "rms_norm_eps": REMOVED})

    ours, target = traced(models / "target", tmp_path / "d", tmp_path), tiny_model("qwen3")
    block = target.model.embed_tokens(torch.tensor([[ROW[ANCHOR], *[MASK_TOKEN] * 7]]))
    hidden = theirs(block, ours["taps"][None, :ANCHOR], position_ids=torch.arange(ANCHOR + 8)[None]).last_hidden_state
    torch.testing.assert_close(ours["draft_logits"], target.lm_head(hidden), rtol=0, atol=1e-4)
    found = diagnose(models / "target", tmp_path / "d")
    assert found.settings.windows == [2048] * 2
    assert found.engines["vLLM"] == found.engines["SGLang"] == "reads the config as blockdraft does"


def test_dspark_without_a_confidence_head(models, tmp_path):
    source = shutil.copytree(models / "dspark", tmp_path / "source")
    edit_tensors(source, {f"{CONFIDENCE}.weight": REMOVED, f"{CONFIDENCE}.bias": REMOVED})
    theirs = save_as(modelopt, source, tmp_path / "theirs")
    config, tensors = exported(theirs, models / "target", tmp_path / "ours")
    assert config["enable_confidence_head"] is config["dflash_config"]["enable_confidence_head"] is False
    assert_same(tensors, load_file(source / "model.safetensors"))
    assert not diagnose(models / "target", tmp_path / "ours").problems
    export_drafter(theirs, models / "target", tmp_path / "d.gguf", "gguf")
    assert not gguf.GGUFReader(tmp_path / "d.gguf").get_field("dflash.has_confidence_head").contents()
    assert f"{CONFIDENCE}.weight" in warm_started(models, theirs, tmp_path / "run")


def test_a_confidence_head_that_reads_only_the_hidden_state(models, tmp_path):
    source = shutil.copytree(models / "dspark", tmp_path / "source")
    narrow = load_file(source / "model.safetensors")[f"{CONFIDENCE}.weight"][:, :64]
    edit_tensors(source, {f"{CONFIDENCE}.weight": narrow})
    widened = warm_started(models, save_as(specforge, source, tmp_path / "theirs"), tmp_path / "run")
    assert_same(widened[f"{CONFIDENCE}.weight"], torch.nn.functional.pad(narrow, (0, 8)))


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_a_copy_in_fp8(models, method, tmp_path):
    drafter = shutil.copytree(models / "dflash2", tmp_path / "fp8")
    weights, stored = {name: each.float() for name, each in load_file(drafter / "model.safetensors").items()}, {}
    for name in [name for name in weights if name.endswith(("proj.weight", "fc.weight", "projection.weight"))]:
        peaks = weights[name].abs().amax((0, 1) if method == "fp8" else 1, keepdim=True)
        codes = (weights[name] / peaks * 448).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv" if method == "fp8" else f"{name}_scale": peaks / 448}
        weights[name] = codes.float() * (peaks / 448)
    edit_tensors(drafter, stored)
    edit_config(drafter, {"quantization_config": {"quant_method": method, "weight_block_size": [128, 128]}})
    config, tensors = exported(drafter, models / "target", tmp_path / "ours")
    assert "quantization_config" not in config
    assert_same(tensors, {name: weight.bfloat16() for name, weight in weights.items()})


@pytest.fixture(scope="module", params=["dflash", "dspark"])
def reduced(request, models):
    save_variant(request.param, folder := models / f"reduced-{request.param}", models / "target", drafted=DRAFTED)
    return folder


def test_a_reduced_vocabulary_drafts_only_its_tokens_by_its_own_head(models, reduced, tmp_path):
    whole = tmp_path / "run/drafter"
    stored, widened = load_file(reduced / "model.safetensors"), warm_started(models, reduced, whole.parent)
    assert "d2t" not in widened
    if (markov := widened.get("markov_head.markov_w2.weight")) is not None:
        assert_same(markov, torch.zeros(256, 8).index_copy(0, DRAFTED, stored["markov_head.markov_w2.weight"].float()))

    ours, unreduced = (traced(models / "target", each, tmp_path)["draft_logits"][0] for each in (reduced, whole))
    hidden = torch.linalg.lstsq(tiny_model("qwen3").lm_head.weight.data, unreduced.T).solution.T
    torch.testing.assert_close(ours[:, DRAFTED], hidden @ stored["lm_head.weight"].T, rtol=0, atol=1e-4)
    assert ours.softmax(-1)[..., DRAFTED].sum(-1).min() > 1 - 1e-6


@pytest.mark.parametrize("token", range(4))
def test_a_reduced_vocabulary_in_decoding_and_replay(token, tmp_path):
    """Of four tokens it may draft one, so a round ends at any other, or after five drafts."""
    save_tiny_model("qwen3", target := tmp_path / "target", vocab_size=4, eos_token_id=None)
    save_variant("dflash", drafter := tmp_path / "d", target, 4, drafted=torch.tensor([token]))
    settings = {"max_new_tokens": 40, "temperature": 0.0, "device": "cpu"}
    reply = blockdraft.generate(target, [0, 1, 2], drafter=drafter, **settings)
    rounds = re.findall(f"{token}{{0,5}}.", "".join(map(str, reply.tokens[1:])))
    (tmp_path / "p.jsonl").write_text('{"input_ids": [0, 1, 2]}')
    replayed = blockdraft.evaluate(target, drafter, data=tmp_path / "p.jsonl", **settings)
    assert reply.rounds == replayed["rounds"] == len(rounds)


def test_an_export_keeps_a_reduced_vocabulary(models, reduced, tmp_path):
    config, tensors = exported(reduced, models / "target", tmp_path / "ours", "speculators")
    stored = load_file(reduced / "model.safetensors")
    assert_same(tensors, {name: each.bfloat16() if each.is_floating_point() else each for name, each in stored.items()})
    assert config["draft_vocab_size"] == len(DRAFTED)
    assert torch.equal(SpeculatorModel.from_pretrained(tmp_path / "ours").d2t, stored["d2t"])
    assert not diagnose(models / "target", tmp_path / "ours").problems

    export_drafter(reduced, models / "target", tmp_path / "d.gguf", "gguf")
    in_gguf = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "d.gguf").tensors}
    assert in_gguf["d2t"].tolist() == DRAFTED.tolist()
    if reduced.name.endswith("dspark"):
        assert list(export_drafter(reduced, models / "target", tmp_path / "hf").launch) == ["vLLM"]
    else:
        with pytest.raises(UserError, match=r"SGLang would take .* keep a reduced vocabulary"):
            export_drafter(reduced, models / "target", tmp_path / "hf")


@pytest.mark.parametrize(
    "offsets", [torch.full([83], 200), torch.full([83], -1), -torch.arange(83), torch.zeros(82).long(), torch.zeros(83)]
)
def test_a_damaged_list_of_tokens_is_refused(models, reduced, offsets, tmp_path):
    edit_tensors(drafter := shutil.copytree(reduced, tmp_path / "d"), {"d2t": offsets})
    assert "its d2t does not list 83 of the 256 tokens" in diagnose(models / "target", drafter).problems[0]


def save_resized(folder, size):
    model = tiny_model("qwen3")
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_a_fine_tune_with_more_tokens_takes_its_bases_drafter(models, name, tmp_path):
    target = save_resized(tmp_path / "target", 260)
    expected = traced(models / "target", models / name, tmp_path)["draft_logits"]
    torch.testing.assert_close(traced(target, models / name, tmp_path)["draft_logits"][..., :256], expected)
    assert any("writes it for this target" in note for note in diagnose(target, models / name).notes)

    config, tensors = exported(models / name, target, tmp_path / "ours")
    assert config["vocab_size"] == 260
    for key, stored in load_file(models / name / "model.safetensors").items():
        is_table = key.endswith("codebook") or key.startswith("markov")
        assert_same(tensors[key], torch.nn.functional.pad(stored, (0, 0, 0, 4)) if is_table else stored)


def test_a_fine_tune_that_dropped_the_mask_token_needs_another(models, reduced, tmp_path):
    target = save_resized(tmp_path / "target", 240)
    with pytest.raises(UserError, match=r"mask token 255.*--mask-token-id"):
        traced(target, reduced, tmp_path)
    with pytest.raises(UserError, match=r"mask token 255.*--mask-token-id"):
        warm_started(models, reduced, tmp_path / "run", target)
    assert "fc.weight" in warm_started(models, reduced, tmp_path / "run", target, mask_token_id=239)


@pytest.mark.parametrize("causal", [False, True])
@torch.no_grad()
def test_a_window_shorter_than_the_block_applies_within_it(models, causal, tmp_path):
    keys = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3, "is_causal": causal}
    theirs, target = save_zlab_drafter(short := tmp_path / "short", **keys), tiny_model("qwen3")
    ours = traced(models / "target", short, tmp_path)
    block = target.model.embed_tokens(torch.tensor([[ROW[ANCHOR], *[MASK_TOKEN] * 7]]))
    positions = torch.arange(ANCHOR + 8)[None]
    hidden = theirs(position_ids=positions, noise_embedding=block, target_hidden=ours["taps"][None, :ANCHOR])
    torch.testing.assert_close(ours["draft_logits"], target.lm_head(hidden), rtol=0, atol=1e-4)
    assert ("shorter than the block" in " ".join(diagnose(models / "target", short).problems)) != causal


def test_llama_cpp_scales_gemmas_embedding_unless_the_drafter_says_otherwise(tmp_path):
    save_tiny_model("gemma4", target := tmp_path / "target")
    save_zlab_drafter(theirs := tmp_path / "theirs")
    found = diagnose(target, theirs)
    assert found.engines["vLLM"] == found.engines["SGLang"] == "reads the config as blockdraft does"
    assert "misreads" in found.engines["llama.cpp"] and "For Gemma" in " ".join(found.problems)
    config, _ = exported(theirs, target, tmp_path / "ours")
    assert config["dflash_config"]["input_embedding_scale"] == 1
    assert "misreads" not in diagnose(target, tmp_path / "ours").engines["llama.cpp"]
