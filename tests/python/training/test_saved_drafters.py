"""A run, its checkpoints and its best drafter work wherever a drafter does."""

import json
import shutil
from pathlib import Path

import blockdraft
import pytest
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from blockdraft.export.card import read_figures
from runs import assert_same_state, checkpoints, command, metrics, write_lines
from test_resume import interrupt
from test_train import greedy_rows
from tiny_models import save_tiny_model

STORED = Path(__file__).parents[2] / "release/stored/version-1"


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def exported(drafter, target, out):
    return weights(export_drafter(drafter, target, out, overwrite=True).path)


def scores(out):
    return {line["step"]: line["acceptance_length"] for line in metrics(out) if "loss" not in line}


@pytest.fixture(scope="module")
def stopped(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    interrupt(settings | {"steps": 40, "save_every": 2}, out, 5)
    return out


@pytest.fixture(scope="module")
def learning(settings, tmp_path_factory):
    """Settings under which the acceptance length rises, and then cannot."""
    folder = tmp_path_factory.mktemp("learning")
    rows = greedy_rows(save_tiny_model("llama", folder / "target", eos_token_id=None), 1, 33)
    data = write_lines(folder / "rows.jsonl", rows)
    changes = {"target": folder / "target", "data": data, "eval_data": data, "max_new_tokens": 33, "anchors": 64}
    return settings | changes | {"accumulate": 1, "lr": 5e-3, "schedule": "constant", "warmup": 0, "eval_every": 5}


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_features": True, "optimizer": "muon", "drafter_devices": "cpu,cpu,cpu"},
        {"sync_every": 3, "drafter_devices": "cpu,cpu,cpu", "arch": "dflash2"},
        {"precision": "bf16", "scale_features": True, "arch": "dspark"},
    ],
    ids=["shards", "local SGD", "bf16"],
)
def test_the_last_checkpoint_exports_to_the_final_drafter(settings, target, tmp_path, changes):
    run = tmp_path / "run"
    blockdraft.train(out=run, **settings | changes | {"steps": 4})
    assert exported(checkpoints(run)[-1], target, tmp_path / "last") == weights(run / "drafter")
    assert (tmp_path / "last/config.json").read_text() == (run / "drafter/config.json").read_text()
    assert exported(checkpoints(run)[-2], target, tmp_path / "earlier") != weights(run / "drafter")
    assert exported(run, target, tmp_path / "newest") == weights(run / "drafter")
    assert read_figures(tmp_path / "newest")["steps"] == 4


def test_every_command_takes_an_unfinished_run(stopped, settings, target, rows, tmp_path):
    for drafter in (stopped, checkpoints(stopped)[0], stopped / "best"):
        models = ("--target", target, "--drafter", drafter)
        for words in (
            ("generate", *models, "--device", "cpu", "--tokens", "5,6,7", "--max-new-tokens", 4),
            ("eval", *models, "--device", "cpu", "--data", rows, "--max-rows", 2, "--max-new-tokens", 4),
            ("trace", *models, "--device", "cpu", "--tokens", "5,6,7", "--anchors", 1, "--out", tmp_path / "trace"),
            ("check", *models),
        ):
            result = command(*words)
            assert result.exit_code == 0, result.output
        assert blockdraft.plan(target, init=drafter, device="cpu")["settings"]["layers"] == settings["layers"]


def test_a_run_is_read_while_it_prunes(settings, target, tmp_path):
    seen = set()

    def on_metrics(line):
        if line["step"] > 4 and "loss" in line and line["step"] % 2:
            seen.add(exported(tmp_path / "run", target, tmp_path / "export"))

    chosen = settings | {"steps": 40, "save_every": 1, "keep_checkpoints": 1}
    blockdraft.train(out=tmp_path / "run", on_metrics=on_metrics, **chosen)
    assert len(seen) > 1


def test_damaged_and_missing_checkpoints_are_named(stopped, target, tmp_path, capsys):
    run = shutil.copytree(stopped, tmp_path / "run")
    *_, earlier, last = checkpoints(run)
    [part] = last.iterdir()
    part.write_bytes(part.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match="checksum"):
        exported(last, target, tmp_path / "out")
    assert exported(run, target, tmp_path / "out") == exported(earlier, target, tmp_path / "out")
    assert "passed over" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(UserError, match="not a complete checkpoint"):
        exported(run / "checkpoints/step-00009999", target, tmp_path / "out")
    with pytest.raises(UserError, match=r"without its run\.json"):
        exported(shutil.copytree(earlier, tmp_path / earlier.name), target, tmp_path / "out")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint yet"):
        exported(run, target, tmp_path / "out")


def test_a_checkpoint_of_format_version_1(tmp_path):
    run, target = shutil.copytree(STORED / "run", tmp_path / "run"), STORED / "target"
    beside_its_drafter = exported(run, target, tmp_path / "first")
    shutil.rmtree(run / "drafter")
    assert exported(checkpoints(run)[0], target, tmp_path / "second") == beside_its_drafter
    configs = [json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "first", tmp_path / "second")]
    assert configs[0] == configs[1]


def test_a_run_resumes_after_the_run_of_its_init_has_gone_on(stopped, settings, target, tmp_path):
    source = shutil.copytree(stopped, tmp_path / "source")
    chosen = settings | {"init": source, "steps": 30}
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    interrupt(chosen, tmp_path / "broken", 2)
    assert weights(tmp_path / "broken/init") == exported(source, target, tmp_path / "export")
    blockdraft.train(out=source, **settings | {"steps": 40})
    assert blockdraft.train(out=tmp_path / "broken", **chosen)["resumed_from"] > 0
    assert_same_state(tmp_path / "unbroken", tmp_path / "broken")
    with pytest.raises(UserError, match="--init has other content"):
        blockdraft.train(out=tmp_path / "broken", **chosen | {"init": source / "drafter"})


@pytest.mark.parametrize("workers", ["cpu", "cpu,cpu"])
def test_patience_ends_a_run_and_its_best_drafter_is_kept(learning, tmp_path, workers):
    chosen = learning | {"steps": 1000, "patience": 3, "drafter_devices": workers, "save_every": 0}
    run = tmp_path / "run"
    summary = blockdraft.train(out=run, **chosen)
    best = max(scores(run), key=scores(run).get)
    assert summary["finished"]
    assert summary["out_of_patience"]
    assert summary["steps"] == best + 15 > 15
    assert [folder.name for folder in checkpoints(run)] == [f"step-{best + 15:08}"]
    assert not (run / "best.partial").exists()
    figures = read_figures(run / "best")
    assert (figures["steps"], figures["acceptance_length"]) == (best, scores(run)[best])
    blockdraft.train(out=tmp_path / "shorter", **chosen | {"steps": best})
    assert weights(run / "best") == weights(tmp_path / "shorter/drafter")

    again = blockdraft.train(out=run, **chosen)
    assert again["resumed_from"] == again["steps"] == summary["steps"]
    assert again["acceptance_length"] == summary["acceptance_length"]

    interrupt(chosen, tmp_path / "broken", best + 6)
    blockdraft.train(out=tmp_path / "broken", **chosen)
    assert_same_state(run, tmp_path / "broken")
    assert weights(tmp_path / "broken/best") == weights(run / "best")
    assert blockdraft.train(out=run, **chosen | {"patience": 4})["steps"] > summary["steps"]
    extended = blockdraft.train(out=tmp_path / "broken", **chosen | {"steps": 2000, "extend": True})
    assert extended["steps"] >= summary["steps"] + 15
    assert blockdraft.train(out=tmp_path / "broken", **chosen | {"steps": 2000})["steps"] == extended["steps"]
