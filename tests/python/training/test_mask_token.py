"""The default mask token has a usable embedding and is not in the data, and `check` finds one that fails either."""

import json
import shutil

import blockdraft
import numpy as np
import pytest
from blockdraft.data import occurrences
from blockdraft.embedding import Embedding
from blockdraft.export import check_drafter, diagnose, export_drafter
from runs import command, write_lines
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def own_target(target, tmp_path):
    return shutil.copytree(target, tmp_path / "target")


def add_tokenizer(folder):
    """Text is 0 to 251, 252 and 253 are special, 254 is an added word, and 255 lies past the tokenizer."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(252)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_tokens(["<a>", "<b>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def shrink_rows(folder, tokens, factor=0.0):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][tokens] *= factor
    save_file(tensors, folder / "model.safetensors")


def rows_with(folder, tokens):
    return write_lines(
        folder / "rows.jsonl", [{"input_ids": [5, *tokens, 6, 7], "loss_mask": [0] + [1] * (len(tokens) + 2)}]
    )


def train(settings, target, tokens=(), **changes):
    changes |= {"target": target, "data": rows_with(target.parent, tokens), "steps": 1, "held_out": 0}
    return blockdraft.train(out=target.parent / "run", **settings | changes)


@pytest.mark.parametrize(
    ("has_tokenizer", "tiny", "used", "expected"),
    [
        (False, [], [], 255),
        (False, [255], [254], 253),
        (True, [], [], 255),
        (True, [255], [253], 252),
        (True, [252, 253, 255], [251], 250),
    ],
)
def test_the_default_is_usable_and_unused(settings, own_target, has_tokenizer, tiny, used, expected):
    if has_tokenizer:
        add_tokenizer(own_target)
    shrink_rows(own_target, tiny, 1e-3)
    summary = train(settings, own_target, used)
    assert summary["settings"]["mask_token_id"] == diagnose(own_target, summary["drafter"]).settings.mask_token
    assert (summary["settings"]["mask_token_id"], summary["problems"]) == (expected, [])
    again = train(settings, own_target, used)
    assert (again["resumed_from"], again["mask_token"]) == (1, summary["mask_token"])


def test_a_given_token_stays_and_its_faults_follow_the_drafter(settings, own_target, tmp_path, capsys):
    shrink_rows(own_target, [255])
    summary = train(settings, own_target, [255, 9, 255], mask_token_id=255)
    before_training = capsys.readouterr().err.partition("The target agrees with")[0]
    zero, used = summary["problems"]
    assert "embedding of zero" in zero and "occurs in the data (2 of 6 tokens)" in used
    assert zero in before_training and used in before_training
    exported = export_drafter(summary["drafter"], own_target, tmp_path / "exported", "speculators")
    assert check_drafter(own_target, exported.path) == [zero, used]


def test_check_looks_in_the_data_and_says_what_it_could_not_check(settings, own_target, tmp_path):
    drafter = train(settings, own_target)["drafter"]
    words = ("check", "--target", own_target, "--drafter", drafter, "--json")
    assert command(*words).exit_code == 0
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [4, 255]}])
    command("prepare", "--target", own_target, "--data", rows_with(tmp_path, [255]), "--out", tmp_path / "arrow")
    for data in (prompts, tmp_path / "rows.jsonl", tmp_path / "arrow"):
        answer = command(*words, "--data", data)
        assert answer.exit_code == 1 and "occurs in the data (1 of" in json.loads(answer.stdout)["problems"][0]

    (tmp_path / "run/drafter/README.md").unlink()
    (own_target / "model.safetensors").unlink()
    diagnosis = diagnose(own_target, drafter)
    assert (diagnosis.problems, len(diagnosis.notes)) == ([], 2)


def test_rows_are_read_from_the_one_shard_that_holds_them(tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="70KB")
    files = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())["weight_map"]
    for other in set(files.values()) - {files["model.embed_tokens.weight"]}:
        (tmp_path / "shards" / other).unlink()
    norms = model.get_input_embeddings().weight.detach().norm(dim=1)
    expected = float(norms[9] / norms.median())
    assert Embedding.find(tmp_path / "shards").relative_norm(9) == pytest.approx(expected, rel=0.02)


def test_of_huge_data_a_spread_sample_is_read_and_small_files_whole(monkeypatch):
    monkeypatch.setattr(occurrences, "MOST_TOKENS", 1000)
    monkeypatch.setattr(occurrences, "PIECE_TOKENS", 10)
    files = {"huge": np.repeat(np.arange(10), 10_000), "small": np.full(95, 10)}
    seen = occurrences.Occurrences(11)
    seen.add_chunks([{"name": name, "ids": ids, "id_offsets": np.array([0, len(ids)])} for name, ids in files.items()])
    assert seen.counts.tolist() == [90] * 10 + [95]
