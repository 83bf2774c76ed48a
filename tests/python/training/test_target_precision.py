"""--target-precision sets the target's precision apart from the drafter's."""

import json

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.errors import UserError
from runs import command, losses, write_lines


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


@pytest.fixture
def train(settings, tmp_path_factory):
    def run(**changes):
        out = tmp_path_factory.mktemp("run")
        return out, blockdraft.train(out=out, **settings | {"steps": 2} | changes)

    return run


@pytest.mark.parametrize(("own", "targets"), [("fp32", "bf16"), ("fp32", "fp8"), ("bf16", "fp32"), ("bf16", "fp8")])
def test_it_changes_the_features_a_little_and_is_recorded(train, own, targets):
    same, _ = train(precision=own)
    mixed, summary = train(precision=own, target_precision=targets)
    assert (summary["settings"]["precision"], summary["settings"]["target_precision"]) == (own, targets)
    assert losses(mixed) != losses(same)
    assert losses(mixed) == pytest.approx(losses(same), rel=0.05)


def test_a_run_resumes_with_its_own(train, settings):
    out, _ = train(target_precision="bf16")
    assert blockdraft.train(out=out, **settings | {"steps": 2})["settings"]["target_precision"] == "bf16"


def test_the_plan_counts_each_models_own_precision(settings):
    def peak(**changes):
        return blockdraft.plan(**settings | changes)["devices"][0]["peak_gib"]

    assert peak(precision="bf16", target_precision="fp8") < peak(precision="bf16") < peak(precision="fp32")
    assert peak(precision="bf16") < peak(precision="bf16", target_precision="fp32")
