"""--recipe long, --rope-scaling and the length that a drafter records."""

import json
from pathlib import Path

import blockdraft
import pytest
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from runs import command, write_lines, write_rows
from tiny_models import save_tiny_model
from zlab_drafters import SCALINGS, save_scaled_drafter


def config_of(summary):
    return json.loads(Path(summary["drafter"], "config.json").read_text())


@pytest.fixture(scope="module")
def short(settings, tmp_path_factory):
    return blockdraft.train(out=tmp_path_factory.mktemp("short"), **settings | {"steps": 2})


def test_the_long_stage_reaches_from_the_trained_length_to_the_targets(settings, short, tmp_path):
    assert config_of(short)["blockdraft_trained_length"] == short["data"]["longest_row"] > 32
    assert "rope_scaling" not in config_of(short)
    data = write_rows(tmp_path / "long.jsonl", 6, (150, 150))
    stage = settings | {"recipe": "long", "data": data, "batch_tokens": 160, "steps": 2, "held_out": 0}
    summary = blockdraft.train(out=tmp_path / "run", init=short["drafter"], **stage)
    config = config_of(summary)
    rate = blockdraft.plan(init=short["drafter"], **stage | {"lr": None})["settings"]["lr"]
    assert rate == pytest.approx(blockdraft.plan(**settings | {"lr": None})["settings"]["lr"] / 3)
    assert config["rope_scaling"].items() >= {"factor": 32, "original_max_position_embeddings": 64}.items()
    assert (config["blockdraft_trained_length"], summary["problems"]) == (150, [])

    # A later stage on short rows keeps both, and so do its checkpoints and exports.
    later = settings | {"recipe": "long", "steps": 1, "held_out": 0}
    blockdraft.train(out=tmp_path / "later", init=summary["drafter"], **later)
    checkpoint = tmp_path / "later/checkpoints/step-00000001"
    export_drafter(checkpoint, settings["target"], tmp_path / "there", "speculators")
    back = export_drafter(tmp_path / "there", settings["target"], tmp_path / "back").path
    assert config_of({"drafter": back}) == config


def test_the_long_stage_needs_a_drafter(settings):
    with pytest.raises(UserError, match="--recipe long needs a drafter"):
        blockdraft.plan(settings["target"], recipe="long")


def test_a_run_does_not_resume_with_another_scaling(settings, tmp_path):
    blockdraft.train(out=tmp_path, **settings | {"steps": 1})
    record = json.loads((tmp_path / "run.json").read_text())
    del record["identity"]["rope_scaling"]  # as in a run from before that setting
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match='--rope-scaling was "keep" and is now "yarn"'):
        blockdraft.train(out=tmp_path, **settings | {"steps": 1, "rope_scaling": "yarn"})


@pytest.mark.parametrize(
    ("init", "flag", "expected"),
    [(None, None, "default"), (None, "target", "llama3"), ("yarn", None, "yarn"), ("yarn", "none", "default")],
)
def test_which_scaling_a_drafter_gets(settings, tmp_path, init, flag, expected):
    save_tiny_model("llama", tmp_path / "target", rope_parameters=SCALINGS["llama3"] | {"rope_theta": 5e5})
    given = {"target": tmp_path / "target", "steps": 1, "held_out": 0, "rope_scaling": flag}
    if init:
        save_scaled_drafter(tmp_path / "init", init)
        given["init"] = str(tmp_path / "init")
    rope = config_of(blockdraft.train(out=tmp_path / "run", **settings | given))["rope_parameters"]
    assert rope.items() >= SCALINGS.get(expected, {"rope_type": "default"}).items()


@pytest.mark.parametrize(("lengths", "beyond"), [((5, 9), 0), ((5, 60, 70), 2)])
def test_eval_warns_beyond_the_trained_length(target, short, tmp_path, lengths, beyond):
    data = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": list(range(3, 3 + length))} for length in lengths])
    words = ["--target", target, "--drafter", short["drafter"], "--data", data, "--max-new-tokens", 8, "--json"]
    result = command("eval", *words, "--device", "cpu")
    figures = json.loads(result.stdout)
    assert (figures["trained_length"], figures["beyond_trained_length"]) == (short["data"]["longest_row"], beyond)
    assert ("--recipe long" in result.stderr) == bool(beyond)
