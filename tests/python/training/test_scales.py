"""Drafters that scale their embedding, or scale and cap their logits, against z-lab's `dflash`."""

import blockdraft
import gguf
import pytest
import torch
from blockdraft.errors import UserError
from blockdraft.export import diagnose, export_drafter
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate
from safetensors.torch import load_file
from test_variants import PROMPT, save_pair
from variant_drafters import save_variant
from zlab_drafters import BLOCK_SIZE, MASK_TOKEN, edit_config, save_zlab_drafter

EMBEDDING = {"input_embedding_scale": 8.0}
LOGITS = {"output_multiplier": 0.25, "final_logit_softcapping": 0.5}
ROW = list(range(3, 23))


def add_scales(drafter, scales):
    edit_config(drafter, {f"dflash_config.{key}": value for key, value in scales.items()})
    return drafter


def traced(target, drafter, out):
    rows = [{"input_ids": ROW, "loss_mask": [1] * len(ROW)}]
    trace(target, rows, out, drafter=drafter, anchors=[15], compute=Compute(device="cpu"))
    return {name: tensor.clone() for name, tensor in load_file(out).items()}


def zlab_dflash2(folder):
    pair = save_pair("dflash2", folder, 4)
    return pair, export_drafter(pair.drafter, pair.target, folder / "hf").path


@torch.no_grad()
def test_the_draft_logits_are_zlabs(target, tmp_path):
    save_zlab_drafter(tmp_path)
    ours = traced(target, add_scales(tmp_path, EMBEDDING | LOGITS), tmp_path / "trace")
    tables, zlab = load_file(target / "model.safetensors"), DFlashDraftModel.from_pretrained(tmp_path)
    block = tables["model.embed_tokens.weight"][None, [ROW[15], *[MASK_TOKEN] * (BLOCK_SIZE - 1)]]
    positions = torch.arange(15 + BLOCK_SIZE)[None]
    hidden = zlab(position_ids=positions, noise_embedding=8 * block, target_hidden=ours["taps"][None, :15])
    theirs = zlab.compute_logits(hidden, lambda states: states @ tables["lm_head.weight"].T)
    torch.testing.assert_close(ours["draft_logits"], theirs, rtol=0, atol=1e-5)


def test_dflash2_decodes_in_zlabs_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # its statistics assume a GPU
    pair, drafter = zlab_dflash2(tmp_path)
    seen = []
    for scales in ({}, {"output_multiplier": 50.0}, {"final_logit_softcapping": 20.0}, EMBEDDING):
        zlab = DFlash2DraftModel.from_pretrained(add_scales(drafter, scales)).float()
        theirs = dflash_generate(zlab, pair.model, torch.tensor([PROMPT]), 50, None, return_stats=True)
        ours = blockdraft.generate(pair.target, PROMPT, drafter=drafter, max_new_tokens=50, device="cpu")
        seen.append(tuple(ours.round_lengths[:-1]))
        assert seen[-1] == tuple(theirs.acceptance_lengths[: len(seen[-1])])
    assert len(set(seen)) > 2


@pytest.mark.parametrize("arch", ["dflash", "dflash2"])
def test_a_warm_start_keeps_all_but_the_cap(settings, tmp_path, capsys, arch):
    target, init = settings["target"], tmp_path / "init"
    save_zlab_drafter(init)
    if arch == "dflash2":
        save_variant(arch, tmp_path / "variant", target)
        export_drafter(tmp_path / "variant", target, init, overwrite=True)
    expected = traced(target, add_scales(init, EMBEDDING | {"output_multiplier": 0.25}), tmp_path / "trace")
    still = settings | {"init": str(add_scales(init, LOGITS)), "steps": 1, "lr": 0, "block_size": None}
    started = blockdraft.train(out=tmp_path / "run", **still)["drafter"]
    assert "soft cap" in capsys.readouterr().err
    assert diagnose(target, started).settings.scales == EMBEDDING
    torch.testing.assert_close(traced(target, started, tmp_path / "trace")["draft_logits"], expected["draft_logits"])
    if arch == "dflash2":
        name = "candidate_selector.hidden_projection.weight"
        before, after = (load_file(f"{folder}/model.safetensors") for folder in (init, started))
        assert torch.equal(after[name] * after["norm.weight"], before[name] * before["norm.weight"])


@pytest.mark.parametrize(
    ("arch", "scales", "nested", "misreading"),
    [
        ("dflash", LOGITS, False, set()),
        ("dflash", EMBEDDING, True, {"vLLM", "SGLang"}),
        ("dflash2", LOGITS, True, set()),
        ("dflash2", LOGITS, False, {"vLLM", "SGLang"}),
        ("dflash2", EMBEDDING, True, {"SGLang"}),
    ],
)
def test_check_and_the_exports_know_who_applies_a_scale(target, tmp_path, arch, scales, nested, misreading):
    drafter = tmp_path / "drafter"
    if arch == "dflash":
        save_zlab_drafter(drafter)
    else:
        save_variant(arch, tmp_path / "variant", target)
        export_drafter(tmp_path / "variant", target, drafter)
    (add_scales if nested else edit_config)(drafter, scales)
    problems = [problem for problem in diagnose(target, drafter).problems if "would take the scales" in problem]
    assert {problem.split()[0] for problem in problems} == misreading

    for layout in ("hf", "speculators") if scales == EMBEDDING else ("speculators",):
        with pytest.raises(UserError, match="gguf keeps its scales"):
            export_drafter(drafter, target, tmp_path / layout, layout)
    if scales == LOGITS:
        exported = diagnose(target, export_drafter(drafter, target, tmp_path / "hf").path)
        assert (exported.settings.scales, exported.problems) == (LOGITS, [])
    fields = gguf.GGUFReader(export_drafter(drafter, target, tmp_path / "d.gguf", "gguf").path).fields
    keys = (gguf.Keys.LLM.EMBEDDING_SCALE, gguf.Keys.LLM.LOGIT_SCALE, gguf.Keys.LLM.FINAL_LOGIT_SOFTCAPPING)
    names = [key.format(arch="dflash") for key in keys]
    assert [fields[name].contents() for name in names if name in fields] == list(scales.values())


def test_scales_that_no_program_agrees_on_are_refused(target, tmp_path):
    save_variant("dspark", tmp_path / "speculators", target)
    dspark = add_scales(export_drafter(tmp_path / "speculators", target, tmp_path / "hf").path, LOGITS)
    edit_config(tmp_path / "speculators", EMBEDDING)
    save_zlab_drafter(tmp_path / "negative")
    add_scales(tmp_path / "negative", {"output_multiplier": -1})
    causes = {dspark: "with DSpark", tmp_path / "speculators": "speculators layout", tmp_path / "negative": "positive"}
    for drafter, cause in causes.items():
        assert cause in diagnose(target, drafter).problems[0]
