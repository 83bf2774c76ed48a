"""--target-precision, as far as the Python package handles it."""

import json

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.errors import UserError
from runs import command, write_lines


def test_missing_replies_are_written_in_the_targets_precision(settings, tmp_path, monkeypatch):
    asked, backend = [], engine.Backend
    monkeypatch.setattr(engine, "Backend", lambda *options: asked.append(options[:2]) or backend(*options))
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [3 + n, 4, 5]} for n in range(20)])
    chosen = settings | {"data": prompts, "steps": 1, "precision": "fp32", "target_precision": "bf16"}
    assert blockdraft.train(out=tmp_path / "run", **chosen)["settings"]["target_precision"] == "bf16"
    assert asked == [("cpu", "bf16")]


def test_a_run_cannot_resume_with_another_target_precision(settings, tmp_path):
    blockdraft.train(out=tmp_path, **settings | {"steps": 1})
    with pytest.raises(UserError, match="--target-precision"):
        blockdraft.train(out=tmp_path, **settings | {"steps": 1, "target_precision": "bf16"})


@pytest.mark.parametrize(
    ("words", "expected"),
    [("", "fp8"), ("--precision fp32", "fp32"), ("--precision fp32 --target-precision bf16", "bf16")],
)
def test_in_a_config_file_it_gives_way_to_precision(target, tmp_path, words, expected):
    (tmp_path / "config.yaml").write_text("precision: bf16\ntarget_precision: fp8\nlayers: 2\n")
    answer = command("plan", "--target", target, "--config", tmp_path / "config.yaml", "--json", *words.split())
    planned = json.loads(answer.stdout)
    assert (planned["settings"]["target_precision"] or planned["precision"]) == expected
