"""Copying exercises, which the target writes."""

import blockdraft
import pytest
import torch
from blockdraft.errors import UserError
from runs import assert_same_state, losses, metrics
from safetensors.torch import load_file
from test_resume import interrupt
from transformers import AutoModelForCausalLM


@pytest.fixture
def copying(settings):
    return settings | {"copy_share": 0.4, "mask_token_id": 5, "held_out": 0}


def written(out):
    rows = load_file(out / "exercises.safetensors")["tokens"]
    return [row[row >= 0] for row in rows if row[0] >= 0]


def test_they_are_the_targets_text_without_the_mask_and_count_as_no_data(copying, tmp_path):
    summary = blockdraft.train(out=tmp_path / "run", **copying)
    plain = blockdraft.train(out=tmp_path / "plain", **copying | {"copy_share": 0})
    assert [summary["data"][key] for key in ("rows", "tokens")] == [plain["data"][key] for key in ("rows", "tokens")]
    assert losses(tmp_path / "run") != losses(tmp_path / "plain")
    assert not (tmp_path / "plain/exercises.safetensors").exists()

    texts = written(tmp_path / "run")
    planned = blockdraft.plan(**copying)["data"]["exercise_tokens"]
    assert abs(len(texts) * 64 - planned) <= 64
    assert not any(5 in text for text in texts)
    model, longest = AutoModelForCausalLM.from_pretrained(copying["target"]), max(texts, key=len).long()
    with torch.no_grad():
        log_odds = model(longest[None]).logits[0, 1:-1].log_softmax(-1)
    assert log_odds.gather(1, longest[2:, None]).mean() > log_odds.mean() + 1


def test_a_short_run_writes_only_its_own_and_extends_to_the_unbroken_one(copying, tmp_path):
    chosen = copying | {"schedule": "constant", "warmup": 0}
    blockdraft.train(out=tmp_path / "whole", **chosen)
    blockdraft.train(out=tmp_path / "run", **chosen | {"steps": 5})
    assert 0 < len(written(tmp_path / "run")) < len(written(tmp_path / "whole"))
    blockdraft.train(out=tmp_path / "run", extend=True, **chosen)
    assert_same_state(tmp_path / "whole", tmp_path / "run")


def test_a_damaged_file_is_named_and_a_deleted_one_written_again(copying, tmp_path):
    chosen, path = copying | {"steps": 30}, tmp_path / "run/exercises.safetensors"
    blockdraft.train(out=tmp_path / "whole", **chosen)
    interrupt(chosen, tmp_path / "run", 2)
    assert metrics(tmp_path / "run")[-1]["step"] < 30
    whole = path.read_bytes()
    for damaged in (whole[:-40], whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"exercises\.safetensors"):
            blockdraft.train(out=tmp_path / "run", **chosen)
    path.unlink()
    blockdraft.train(out=tmp_path / "run", **chosen)
    assert_same_state(tmp_path / "whole", tmp_path / "run")
