"""--extend, and the warnings that lead to it."""

import shutil

import blockdraft
import pytest
from blockdraft.errors import UserError
from runs import assert_same_state, checkpoints, command, losses, metrics, write_lines, write_rows
from test_resume import interrupt
from test_train import greedy_rows
from tiny_models import save_tiny_model


def rates(out):
    return [line["learning_rate"] for line in metrics(out) if "loss" in line]


@pytest.mark.parametrize("schedule", ["constant", "wsd"])
def test_an_extended_run_equals_an_unbroken_one(settings, tmp_path, schedule):
    chosen = settings | {"schedule": schedule, "warmup": 0, "keep_checkpoints": 1, "optimizer": "muon"}
    blockdraft.train(out=tmp_path / "unbroken", **chosen | {"steps": 40})
    blockdraft.train(out=tmp_path / "run", **chosen | {"steps": 20})
    with pytest.raises(UserError, match=r"--steps was 20 and is now 40.* add --extend"):
        blockdraft.train(out=tmp_path / "run", **chosen | {"steps": 40})
    with pytest.raises(UserError, match="--lr was") as refusal:
        blockdraft.train(out=tmp_path / "run", **chosen | {"steps": 40, "lr": 1, "extend": True})
    assert "--extend" not in str(refusal.value)

    stopped = shutil.copytree(tmp_path / "run", tmp_path / "stopped")
    extended = chosen | {"steps": 40, "extend": True}
    summary = blockdraft.train(out=tmp_path / "run", **extended)
    assert summary["resumed_from"] == (20 if schedule == "constant" else 15)
    assert_same_state(tmp_path / "unbroken", tmp_path / "run")
    assert command("train", "--config", tmp_path / "run/config.yaml").exit_code == 0

    reached = interrupt(extended, stopped, 22)
    assert blockdraft.train(out=stopped, **extended)["resumed_from"] == reached
    assert_same_state(tmp_path / "unbroken", stopped)


def test_more_epochs_bring_no_new_warm_up(settings, tmp_path):
    chosen = settings | {"steps": None, "epochs": 2, "warmup": 0.4, "schedule": "constant"}
    first = blockdraft.train(out=tmp_path, **chosen)["steps"]
    assert blockdraft.train(out=tmp_path, **chosen | {"epochs": 8, "extend": True})["steps"] > 3 * first
    assert rates(tmp_path)[0] < settings["lr"]
    assert set(rates(tmp_path)[first:]) == {settings["lr"]}
    with pytest.raises(UserError, match="has reached step"):
        blockdraft.train(out=tmp_path, **chosen | {"extend": True})


def test_fewer_steps_decay_early(settings, tmp_path):
    chosen = settings | {"steps": 1000, "schedule": "wsd", "warmup": 0.002}
    reached = interrupt(chosen, tmp_path, 20)
    assert blockdraft.train(out=tmp_path, **chosen | {"steps": reached + 4, "extend": True})["finished"]
    shares = [rate / settings["lr"] for rate in rates(tmp_path)]
    assert shares[reached - 1 :] == pytest.approx([1, 1, 0.75, 0.5, 0.25])


def test_a_lost_checkpoint_before_the_decay_is_warned_of(settings, tmp_path, capsys):
    chosen = settings | {"schedule": "wsd", "keep_checkpoints": 1}
    blockdraft.train(out=tmp_path, **chosen)
    before_decay, _ = checkpoints(tmp_path)
    shutil.rmtree(before_decay)
    assert blockdraft.train(out=tmp_path, **chosen | {"steps": 12, "extend": True})["resumed_from"] == 8
    assert "rate rises again" in " ".join(capsys.readouterr().err.split())


def test_more_data_leaves_the_prompts_of_eval_data_as_they_were(settings, rows, tmp_path):
    more = {"data": [rows, write_rows(tmp_path / "more.jsonl", seed=1)], "steps": 12, "extend": True}
    chosen = settings | {"eval_data": write_rows(tmp_path / "eval.jsonl", 4, seed=2), "schedule": "constant"}
    first = blockdraft.train(out=tmp_path / "run", **chosen)
    before = losses(tmp_path / "run")
    second = blockdraft.train(out=tmp_path / "run", **chosen | more)
    assert (second["resumed_from"], second["data"]["rows"]) == (8, 2 * first["data"]["rows"])
    assert second["lookup_acceptance_length"] == first["lookup_acceptance_length"]
    assert losses(tmp_path / "run")[:8] == before


@pytest.mark.parametrize("labels", ["data", "target"])
def test_sampled_replies_are_not_blamed_on_someone_else(settings, tmp_path, capsys, labels):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [n, n + 1, n + 2]} for n in range(3, 23)])
    blockdraft.train(out=tmp_path / "run", **settings | {"data": prompts, "temperature": 5, "labels": labels})
    warnings = " ".join(capsys.readouterr().err.split())
    assert "samples at --temperature 5" in warnings
    assert "someone else" not in warnings
    assert ("--labels target" in warnings) == (labels == "data")


def test_ending_below_lookup_is_warned_of(settings, tmp_path, capsys):
    rows = greedy_rows(save_tiny_model("llama", tmp_path / "target", eos_token_id=None), 8, 50)
    changes = {"target": tmp_path / "target", "eval_data": write_lines(tmp_path / "eval.jsonl", rows)}
    summary = blockdraft.train(out=tmp_path / "run", **settings | changes | {"steps": 1, "max_new_tokens": 50})
    assert summary["acceptance_length"] < summary["lookup_acceptance_length"]
    assert "of n-gram lookup, which needs no drafter" in " ".join(capsys.readouterr().err.split())
