"""--dedupe, --sample and --mix in the commands that run a target."""

import json

import blockdraft
import pytest
from runs import assert_same_state, command, write_lines


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7 + n % 20]} for n in range(40)])


def test_only_the_chosen_prompts_are_answered(target, prompts, tmp_path):
    words = ["--target", target, "--data", prompts, "--out", tmp_path / "rows", "--device", "cpu", "--json"]
    result = json.loads(command("regenerate", *words, "--max-new-tokens", 3, "--dedupe", "--sample", 6).stdout)
    assert [result[name] for name in ("written", "duplicates", "not_chosen")] == [6, 20, 14]
    assert len((tmp_path / "rows" / "replies.journal").read_text().splitlines()) == 6


def test_a_run_on_chosen_rows_is_that_on_their_copy_and_resumes(settings, target, rows, prompts, tmp_path):
    command("prepare", "--target", target, "--data", rows, "--out", tmp_path / "all")
    command("prepare", "--target", target, "--data", rows, "--out", tmp_path / "some", "--sample", 25)
    chosen = settings | {"data": [tmp_path / "all", prompts], "mix": [1, 0], "sample": 25, "eval_data": prompts}
    summary = blockdraft.train(out=tmp_path / "run", **chosen)
    blockdraft.train(out=tmp_path / "copy", **settings | {"data": tmp_path / "some", "eval_data": prompts})
    assert summary["data"]["rows"] == 25
    assert_same_state(tmp_path / "run", tmp_path / "copy")

    words = ["--config", tmp_path / "run" / "config.yaml", "--cache-dir", tmp_path / "empty", "--json"]
    assert json.loads(command("train", *words).stdout)["resumed_from"] == settings["steps"]
    result = blockdraft.evaluate(target, tmp_path / "run", data=prompts, sample=3, max_new_tokens=4, device="cpu")
    assert result["prompts"] == 3


def test_a_plan_counts_only_the_chosen_tokens(target, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}] * 40)
    command("prepare", "--target", target, "--data", rows, "--out", tmp_path / "all")
    whole, part = (blockdraft.plan(target, data=tmp_path / "all", gpus="1xH200", sample=n) for n in (None, 10))
    assert whole["seconds"] == pytest.approx(4 * part["seconds"])
