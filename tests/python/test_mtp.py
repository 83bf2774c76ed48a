"""The target's own MTP head in `eval`."""

import json
import shutil
from types import SimpleNamespace

import blockdraft
import pytest
import torch
from blockdraft.cli import build_app
from blockdraft.engine import engine
from blockdraft.hub import model_folder
from blockdraft.settings import Compute
from devices import ON_GPU
from mtp_heads import add_tensors, draft_logits, stored_tensors, tiny_head
from peft_adapters import save_adapter
from safetensors.torch import save_file
from tiny_models import random_rows, save_official, save_tiny_model, tiny_model
from typer.testing import CliRunner
from zlab_drafters import BLOCK_SIZE, save_zlab_drafter

DRAFTS = BLOCK_SIZE - 1
SAMPLING = {"max_new_tokens": 150, "temperature": 0.7, "device": "cpu"}  # more anchors than are drafted at once
PROMPT = [0, 1, 1]


def assert_same_logits(folder, model, head, device="cpu", tolerance=1e-4):
    (row,), drafts = random_rows([14]), 4
    ours = engine.Target(folder, Compute(device=device).backend()).forward_mtp(folder, row, drafts)
    ours = torch.from_numpy(ours).unflatten(0, (-1, drafts))
    for anchor in (1, 2, 5, 9):
        theirs = draft_logits(model, head, row[: anchor + 1], drafts, forced=row[anchor + 1 :])
        assert ((ours[anchor - 1] - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize(
    ("family", "keys", "layout"),
    [
        ("qwen3_5", {}, {}),
        ("qwen3_5", {"tie_word_embeddings": True}, {}),
        ("qwen3_5", {}, {"fp8_scales": torch.bfloat16}),
        ("qwen3_5_moe", {}, {}),
        ("qwen3_5_moe", {}, {"stacked": True}),
        ("qwen3_5_moe", {}, {"fp8_scales": torch.float32}),
    ],
)
def test_the_logits_of_every_draft_are_those_of_speculators(tmp_path, family, keys, layout):
    model = tiny_model(family, **keys)
    head = tiny_head(model)
    save_official(model, tmp_path, mtp=stored_tensors(head), **layout)
    assert_same_logits(tmp_path, model, head)


@pytest.mark.parametrize("device", [ON_GPU])
def test_on_a_gpu_they_are_close_at_the_real_size_of_a_head(tmp_path, device):
    sizes = {"hidden_size": 512, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny_model("qwen3_5", intermediate_size=1024, **sizes)
    head = tiny_head(model)
    save_official(model, tmp_path, mtp=stored_tensors(head))
    assert_same_logits(tmp_path, model, head, device, tolerance=0.1)


def test_a_head_in_its_own_file_is_found_and_only_its_first_layer_runs(tmp_path):
    model = save_tiny_model("qwen3_5", tmp_path)
    head = tiny_head(model)
    tensors = stored_tensors(head) | {"mtp.layers.1.mlp.down_proj.weight": torch.ones(64, 96)}
    save_file(tensors, tmp_path / "model_mtp.safetensors")
    assert_same_logits(tmp_path, model, head)


def test_an_adapter_changes_the_target_and_not_the_heads_layer_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDRAFT_CACHE", str(tmp_path / "cache"))
    model = save_tiny_model("qwen3_5", tmp_path / "base")
    head = tiny_head(model)
    add_tensors(tmp_path / "base", stored_tensors(head))
    adapted = save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["down_proj"])
    assert_same_logits(model_folder(tmp_path / "adapter"), adapted.merge_and_unload(), head)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With two tokens, a random head is often right several times in a row."""
    folder = tmp_path_factory.mktemp("models")
    model = save_tiny_model("qwen3_5", folder / "bare", vocab_size=2, bos_token_id=None, eos_token_id=None)
    head = tiny_head(model)
    add_tensors(shutil.copytree(folder / "bare", folder / "target"), stored_tensors(head))
    save_zlab_drafter(folder / "drafter", vocab_size=2, dflash_config={"mask_token_id": 1, "target_layer_ids": [0, 2]})
    for name, prompts in {"one": [PROMPT], "more": [[1], [1, 0], [0, 0, 1, 0]]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in prompts))
    return SimpleNamespace(folder=folder, model=model, head=head, target=folder / "target", drafter=folder / "drafter")


def evaluate(models, target, data=("one",), **flags):
    data = [models.folder / f"{name}.jsonl" for name in data]
    return blockdraft.evaluate(target, models.drafter, data=data, tree_budgets=[0], **SAMPLING | flags)


def test_each_number_of_drafts_takes_the_rounds_of_drafting_token_by_token(models):
    text = PROMPT + blockdraft.generate(models.target, PROMPT, **SAMPLING).tokens
    accepted = {}
    sizes = evaluate(models, models.target)["mtp"]["by_drafts"]
    assert [size["drafts"] for size in sizes] == [1, 3, DRAFTS]
    for size in sizes:
        anchor, lengths = len(PROMPT), []
        while following := text[anchor + 1 :]:
            if anchor not in accepted:
                drafted = draft_logits(models.model, models.head, text[: anchor + 1], DRAFTS).argmax(1).tolist()
                accepted[anchor] = [*map(int.__eq__, drafted, following), False].index(False)
            lengths.append(min(accepted[anchor] + 1, size["drafts"] + 1, len(following)))
            anchor += lengths[-1]
        shares = [sum(length > draft + 1 for length in lengths) / len(lengths) for draft in range(size["drafts"])]
        assert (size["rounds"], size["by_position"]) == (len(lengths), pytest.approx(shares))
    assert max(accepted.values()) > 3


def test_the_gain_over_the_head_is_paired_for_every_source(models):
    result = evaluate(models, models.target, ("one", "more"), max_new_tokens=30)
    assert result["mtp_missing"] is None
    assert result["mtp"]["by_drafts"][-1].items() >= {"drafts": DRAFTS, "rounds": result["mtp"]["rounds"]}.items()
    groups = [[each, *each["by_source"]] for each in (result["gain_over_mtp"], result, result["mtp"])]
    assert len(groups[0]) == 3
    for gain, ours, head in zip(*groups, strict=True):
        assert gain["difference"] == pytest.approx(ours["acceptance_length"] - head["acceptance_length"])
        low, high = gain["interval"] or [gain["difference"]] * 2  # a single reply has none
        assert low <= gain["difference"] <= high


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (None, "holds no tensors named mtp.*"),
        ({"mtp.fc.weight": None}, "lacks the tensor mtp.fc.weight"),
        ({"mtp.norm.weight": torch.ones(3)}, "mtp.norm.weight has the shape [3]"),
        ({"mtp.gate.weight": torch.ones(3)}, "holds the tensor mtp.gate.weight"),
        ({"mtp.fc.weight": torch.ones(64, 128, dtype=torch.int16)}, "mtp.fc.weight holds"),
        ({"mtp.fc.weight": torch.full((64, 128), torch.nan)}, "infinite or NaN"),
    ],
)
def test_a_head_that_cannot_run_is_explained_and_changes_nothing_else(models, tmp_path, changes, reason):
    target = shutil.copytree(models.folder / "bare", tmp_path / "target")
    if changes:
        add_tensors(target, {name: x for name, x in (stored_tensors(models.head) | changes).items() if x is not None})
    result, whole = (evaluate(models, each, max_new_tokens=8) for each in (target, models.target))
    assert reason in result["mtp_missing"]
    assert (result["mtp"], result["gain_over_mtp"], result["methods"]) == (None, None, whole["methods"])


def test_another_family_lacks_no_head_unless_it_stores_one(models, tmp_path):
    save_tiny_model("qwen3", tmp_path, vocab_size=2, bos_token_id=None, eos_token_id=None)
    result = evaluate(models, tmp_path, max_new_tokens=8)
    assert (result["mtp"], result["gain_over_mtp"], result["mtp_missing"]) == (None, None, None)
    add_tensors(tmp_path, {"mtp.fc.weight": torch.ones(64, 128)})
    assert "this is a qwen3 model" in evaluate(models, tmp_path, max_new_tokens=8)["mtp_missing"]


def test_the_text_has_the_head_or_why_it_is_missing(models):
    def run(target):
        words = ["--target", target, "--drafter", models.drafter, "--data", models.folder / "more.jsonl"]
        words += ["--max-new-tokens", 8, "--device", "cpu"]
        return CliRunner().invoke(build_app(), ["eval", *map(str, words)], catch_exceptions=False)

    headline, lengths, gains, sizes, *_ = run(models.target).stdout.split("\n\n")
    assert all("MTP head" in section for section in (headline, lengths, sizes))
    assert "chain - MTP" in gains
    without = run(models.folder / "bare")
    assert (without.exit_code, "MTP" in without.stdout) == (0, False)
    assert "MTP head is left out" in without.stderr
