"""Rows on which the target fails, and steps whose gradient overflows."""

import json
import shutil
import subprocess
import sys

import blockdraft
import pytest
import torch
from blockdraft.errors import UserError
from datasets import load_from_disk
from devices import DEVICES
from runs import checkpoints, command, flags, losses, write_lines
from safetensors.torch import load_file, save_file
from torchrun import TORCHRUN

POISON = 251


def altered(target, folder, name, index, factor):
    shutil.copytree(target, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[name][index] *= factor
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def poisoned(target, tmp_path):
    return altered(target, tmp_path / "poisoned", "model.embed_tokens.weight", POISON, torch.inf)


@pytest.fixture
def overflowing(target, tmp_path):
    """Its loss is finite, and the gradient's norm is not."""
    return altered(target, tmp_path / "overflowing", "lm_head.weight", slice(None), 1e25)


def row(token):
    return {"input_ids": [9, 8, token, 7, 6], "loss_mask": [0, 1, 1, 1, 1]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [{}, {"cache_features": "memory"}, {"accumulate": 2, "host_staging": True}])
def test_the_other_rows_train_as_if_the_row_were_not_there(settings, poisoned, tmp_path, capsys, device, changes):
    """One micro-batch holds all rows, and every anchor is drawn."""
    chosen = settings | {"target": poisoned, "device": device, "anchors": 32, "held_out": 0, "steps": 4} | changes
    clean = write_lines(tmp_path / "clean.jsonl", [row(token) for token in (5, 10, 11, 12)])
    data = write_lines(tmp_path / "rows.jsonl", [row(token) for token in (5, POISON, 10, 11, POISON, 12)])
    expected = blockdraft.train(out=tmp_path / "clean", **chosen | {"data": clean})
    summary = blockdraft.train(out=tmp_path / "run", **chosen | {"data": data})

    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "clean"), rel=1e-4 if device == "cpu" else 0.02)
    assert (summary["skipped_steps"], summary["tokens"]) == (0, expected["tokens"])
    assert summary["acceptance_length"] == pytest.approx(expected["acceptance_length"], rel=0.1)
    named = [name for name in summary["rows_left_out"] if name.startswith("Row")]
    assert [name.split()[1] for name in named] == ["2", "5"]
    assert all("rows.jsonl" in name for name in named)
    assert " ".join(capsys.readouterr().err.split()).count("Row 2 of") == 1
    assert (
        blockdraft.train(out=tmp_path / "run", **chosen | {"data": data})["rows_left_out"] == summary["rows_left_out"]
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_that_is_not_finite_is_named_and_spoils_no_other_reply(poisoned, tmp_path, device):
    """All begin alike, so they share a pass and a prefix."""

    def regenerate(name, tokens):
        data = write_lines(tmp_path / f"{name}.jsonl", [{"input_ids": [9] * 20 + [token, 7]} for token in tokens])
        chosen = {"target": poisoned, "data": data, "out": tmp_path / name, "max_new_tokens": 3, "device": device}
        assert command("regenerate", *flags(chosen)).exit_code == 0
        return load_from_disk(tmp_path / name)["input_ids"][:]

    assert regenerate("rows", (5, POISON, 10, 11, 12)) == regenerate("clean", (5, 10, 11, 12))
    [skipped] = map(json.loads, (tmp_path / "rows/skipped.jsonl").read_text().splitlines())
    assert skipped["place"].endswith("line 2")
    assert "infinite or NaN" in skipped["reason"]


def test_under_torchrun_a_prompt_that_is_not_finite_is_named_too(poisoned, tmp_path):
    """Every process tries it before it is skipped."""
    data = write_lines(tmp_path / "a.jsonl", [{"input_ids": [9, token, 7]} for token in (5, POISON, 10)])
    chosen = {"target": poisoned, "data": data, "out": tmp_path / "rows", "max_new_tokens": 3, "device": "cpu"}
    subprocess.run([sys.executable, *TORCHRUN, "-m", "blockdraft", "regenerate", *flags(chosen)], check=True)
    assert [ids[1] for ids in load_from_disk(tmp_path / "rows")["input_ids"]] == [5, 10]
    [skipped] = map(json.loads, (tmp_path / "rows/skipped.jsonl").read_text().splitlines())
    assert skipped["place"].endswith("line 2")
    assert "infinite or NaN" in skipped["reason"]


def test_a_target_that_fails_on_every_row_stops_the_run(settings, poisoned, tmp_path):
    changes = {"target": poisoned, "data": write_lines(tmp_path / "rows.jsonl", [row(POISON)])}
    with pytest.raises(UserError, match="not finite in 10 steps in a row"):
        blockdraft.train(out=tmp_path / "run", **settings | changes | {"steps": 50, "save_every": 2})
    state = load_file(checkpoints(tmp_path / "run")[0] / "part-0-of-1.safetensors")
    assert all(each.isfinite().all() for each in state.values())


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_is_not_finite_changes_nothing(settings, overflowing, tmp_path, optimizer):
    changes = {"target": overflowing, "steps": 2, "clip": 0, "save_every": 1, "optimizer": optimizer}
    assert blockdraft.train(out=tmp_path / "run", **settings | changes)["skipped_steps"] == 2
    assert losses(tmp_path / "run") == [None, None]
    first, second = (load_file(folder / "part-0-of-1.safetensors") for folder in checkpoints(tmp_path / "run"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not any(value.any() for name, value in second.items() if not name.startswith("master"))


def test_workers_that_train_apart_skip_a_step_together(settings, overflowing, tmp_path):
    """In each step one worker's gradient overflows, and the other's row is left out, so that its own is finite."""
    target = altered(overflowing, tmp_path / "both", "model.embed_tokens.weight", POISON, torch.inf)
    data = write_lines(tmp_path / "rows.jsonl", [row(5), row(POISON) | {"loss_mask": [0, 0, 1, 1, 1]}])
    changes = {"target": target, "data": data, "batch_tokens": 5, "held_out": 0, "steps": 4}
    changes |= {"drafter_devices": "cpu,cpu", "accumulate": 2, "sync_every": 2}
    assert blockdraft.train(out=tmp_path / "run", **settings | changes)["skipped_steps"] == 4
    parts = checkpoints(tmp_path / "run")[-1].iterdir()
    assert [load_file(part)["updates"].item() for part in parts] == [0, 0]


def test_repeated_failures_stop_the_run(settings, overflowing, tmp_path):
    with pytest.raises(UserError, match="not finite in 10 steps in a row"):
        blockdraft.train(out=tmp_path / "run", **settings | {"target": overflowing, "steps": 50})
