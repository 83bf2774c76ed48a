"""Replies by the built-in engine."""

import shutil

import pytest
import torch
from blockdraft.data.settings import DataSettings, ReplySettings
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.training import training_rows
from blockdraft.errors import UserError
from blockdraft.settings import Compute
from chats import VOCABULARY, Workbench, chat, real_template, save_tokenizer, turns_of, write_lines
from tiny_models import save_tiny_model

PROMPTS = [{"input_ids": [3, 4 + index, *range(index % 5)]} for index in range(20)]
FLAGS = ("--device", "cpu", "--max-new-tokens", 6)


@pytest.fixture
def bare(tmp_path):
    """A target with no tokenizer."""
    save_tiny_model("qwen3", tmp_path / "bare", eos_token_id=None)
    return Workbench(tmp_path / "bare", None, tmp_path)


def test_every_turn_is_the_greedy_reply_of_transformers(tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "target", vocab_size=VOCABULARY, eos_token_id=list(range(40)))
    bench = Workbench(tmp_path / "target", save_tokenizer(tmp_path / "target", real_template("qwen3")), tmp_path)
    data = [chat(f"Ask {index}", "stale", "More", "stale") for index in range(5)] + [{"question": "Why?"}]
    rows, stops = bench.regenerate(data, *FLAGS), Tokenizer(bench.target).stop_tokens
    assert bench.tokenizer.convert_tokens_to_ids("<|im_end|>") in stops
    turns = list(turns_of(rows))
    assert len(turns) == bench.result["written"] == 11
    for prompt, reply in turns:
        whole = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=stops)
        assert prompt + reply == whole[0].tolist()
    assert 0 < bench.result["cut_off"] == sum(reply[-1] not in stops for _, reply in turns) < 11


def test_sampled_replies_depend_on_the_seed_and_not_on_the_order(bare):
    def replies(data, *flags):
        return [tuple(row["input_ids"]) for row in bare.regenerate(data, *FLAGS, "--temperature", 1, *flags)]

    first = replies(PROMPTS)
    assert replies(PROMPTS[::-1]) == first[::-1]
    assert not set(replies(PROMPTS, "--seed", 1)) & set(first)
    assert len(set(replies(PROMPTS[:1] * 5))) == 5


def test_training_keeps_given_replies_and_writes_again_for_other_weights(bare, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}, PROMPTS[0]])

    def tokens(target):
        settings = DataSettings(data=(str(data),)), ReplySettings(max_new_tokens=6)
        compute = Compute(device="cpu", cache_dir=tmp_path / "cache")
        [chunk] = training_rows(target, *settings, compute, lambda *_: None).chunks
        return chunk["name"], chunk["ids"].tolist()

    file, first = tokens(bare.target)
    assert first == [1, 2, 3, *bare.regenerate(PROMPTS[:1], *FLAGS)[0]["input_ids"]]
    assert tokens(shutil.copytree(bare.target, tmp_path / "moved")) == (file, first)
    save_tiny_model("qwen3", bare.target, seed=1, eos_token_id=None)
    assert tokens(bare.target)[1] != first


ANSWERED = [{"input_ids": [3, 4 + index, 9, 9], "loss_mask": [0, 0, 1, 1]} for index in range(60)]


def test_a_larger_share_keeps_the_replies_of_a_smaller(bare):
    def rewritten(data, share, *flags, out=None):
        rows = bare.regenerate([*data, PROMPTS[1]], *FLAGS, "--regenerate-share", share, *flags, out=out)
        changed = {tuple(row["input_ids"]) for row in rows[:-1] if len(row["input_ids"]) > 4}
        assert (bare.result["written"], bare.result["kept"]) == (len(changed) + 1, len(data) - len(changed))
        return changed

    quarter = rewritten(ANSWERED, 0.25)
    half = rewritten(ANSWERED, 0.5, out=bare.out)
    assert 8 < len(quarter) < 22 < len(half) < 38 and quarter < half
    assert len((bare.out / "replies.journal").read_text().splitlines()) == len(half) + 1
    assert rewritten(ANSWERED[::-1], 0.5) == half != rewritten(ANSWERED, 0.5, "--seed", 1)


@pytest.mark.parametrize(
    ("share", "same", "other"), [(0, "--keep-replies", "--no-keep-replies"), (1, "--no-keep-replies", "--keep-replies")]
)
def test_the_ends_of_the_share_are_keep_replies(bare, share, same, other):
    def manifest(*flags):
        bare.regenerate(ANSWERED[:3], *FLAGS, *flags)
        return (bare.out / "blockdraft.json").read_text()

    assert manifest("--regenerate-share", share) == manifest(same) == manifest("--regenerate-share", share, same)
    with pytest.raises(UserError, match=f"{other} has .* contradicts --regenerate-share"):
        manifest("--regenerate-share", share, other)
