"""Rows that are longer than a micro-batch."""

import json
import random
import shutil

import blockdraft
import pyarrow as pa
import pytest
import torch
from devices import DEVICES
from runs import assert_same_state, checkpoints, command, losses, write_lines
from safetensors.torch import load_file, save_file
from test_resume import interrupt
from tiny_models import save_tiny_model


def row(length, *trained, seed=0):
    """`trained` are the starts and ends of its replies."""
    draw = random.Random(seed)
    mask = [int(any(start <= index < end for start, end in trained)) for index in range(length)]
    return {"input_ids": [draw.randrange(3, 250) for _ in range(length)], "loss_mask": mask}


def gradients(out):
    """After one step AdamW's first moment is the gradient times a constant."""
    state = load_file(checkpoints(out)[-1] / "part-0-of-1.safetensors")
    return torch.cat([value.flatten() for name, value in sorted(state.items()) if name.startswith("mean")])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize(
    "drafter",
    [
        {"window": 0},
        {"window": 20, "full_layers": [1], "arch": "dflash2", "loss": "ce,kl"},
        {"window": 20, "full_layers": []},
        {"window": 90, "full_layers": [], "host_staging": True},
    ],
)
def test_a_row_in_chunks_gives_the_loss_and_gradients_of_one_piece(settings, tmp_path, device, family, drafter):
    save_tiny_model(family, tmp_path / "target", eos_token_id=None)
    data = write_lines(tmp_path / "rows.jsonl", [row(310, (240, 255), (270, 300))])
    chosen = settings | drafter | {"target": tmp_path / "target", "data": data, "device": device, "anchors": 48}
    chosen |= {"steps": 1, "accumulate": 1, "held_out": 0, "clip": 0}
    whole = blockdraft.train(out=tmp_path / "whole", **chosen | {"batch_tokens": 320})
    chunked = blockdraft.train(out=tmp_path / "chunks", **chosen | {"batch_tokens": 72})

    tolerance = 1e-4 if device == "cpu" else 5e-2
    assert losses(tmp_path / "chunks") == pytest.approx(losses(tmp_path / "whole"), rel=tolerance)
    expected = gradients(tmp_path / "whole")
    assert (gradients(tmp_path / "chunks") - expected).norm() < tolerance * expected.norm()
    assert (chunked["data"]["cut_rows"], chunked["data"]["tokens"]) == (0, 310)
    for key in ("agreement", "acceptance_length"):
        assert chunked[key] == pytest.approx(whole[key], abs=tolerance)


@pytest.fixture
def mixed(settings, tmp_path):
    """Short rows, and agent traces with their replies at the end."""
    lengths = [30, 400, 20, 64, 65, 250, 12, 333] * 3
    rows = [row(length, (length - 10, length), seed=seed) for seed, length in enumerate(lengths)]
    return settings | {"data": write_lines(tmp_path / "rows.jsonl", rows), "held_out": 0.25, "steps": 14}


def test_long_and_short_rows_train_alike_on_any_workers_and_resume(mixed, tmp_path):
    summary = blockdraft.train(out=tmp_path / "one", **mixed)
    assert (summary["data"]["cut_rows"], summary["data"]["longest_row"]) == (0, 400)
    assert summary["data"]["held_out_prompts"] == 6
    assert max(map(len, json.loads((tmp_path / "one/run.json").read_text())["split"]["prompts"])) > 64

    several = blockdraft.train(
        out=tmp_path / "several", target_devices="cpu,cpu,cpu", drafter_devices="cpu,cpu", **mixed
    )
    assert losses(tmp_path / "several") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    assert several["tokens"] == summary["tokens"]

    interrupt(mixed, tmp_path / "resumed", 3)
    blockdraft.train(out=tmp_path / "resumed", **mixed)
    assert_same_state(tmp_path / "one", tmp_path / "resumed")


def test_token_rows_are_cut_at_max_length_and_counted(settings, tmp_path, capsys):
    data = write_lines(tmp_path / "rows.jsonl", [row(length, (5, length), seed=length) for length in (50, 100, 300)])
    assert command("prepare", "--target", settings["target"], "--data", data, "--out", tmp_path / "rows").exit_code == 0
    changes = {"data": tmp_path / "rows", "max_length": 128, "held_out": 0, "steps": 1}
    summary = blockdraft.train(out=tmp_path / "run", **settings | changes)
    assert (summary["data"]["cut_rows"], summary["tokens"]) == (1, 50 + 100 + 128)
    assert "1 of 3 rows are cut to 128 tokens (--max-length)" in " ".join(capsys.readouterr().err.split())


def test_a_run_from_before_long_rows_goes_on_cutting_them(settings, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [row(length, (5, length), seed=length) for length in (50, 100, 300)])
    assert command("prepare", "--target", settings["target"], "--data", data, "--out", tmp_path / "rows").exit_code == 0
    chosen = settings | {"data": tmp_path / "rows", "held_out": 0, "steps": 30}
    blockdraft.train(out=tmp_path / "cut", max_length=64, **chosen)
    interrupt(chosen | {"max_length": 64}, tmp_path / "run", 2)
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["row_limits"], record["identity"]["max_length"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert blockdraft.train(out=tmp_path / "run", **chosen)["data"]["cut_rows"] == 2
    assert_same_state(tmp_path / "cut", tmp_path / "run")


def test_token_rows_with_nothing_to_train_within_max_length_are_counted(settings, tmp_path, capsys):
    data = write_lines(tmp_path / "rows.jsonl", [row(50, (5, 50)), row(300, (200, 300)), row(50, (9, 10))])
    assert command("prepare", "--target", settings["target"], "--data", data, "--out", tmp_path / "rows").exit_code == 0
    changes = {"data": tmp_path / "rows", "max_length": 128, "held_out": 0, "steps": 1}
    counts = blockdraft.train(out=tmp_path / "run", **settings | changes)["data"]
    assert (counts["rows"], counts["untrainable_rows"]) == (1, 2)
    assert "2 rows are left out" in capsys.readouterr().err


def write_turns(folder, joined, change=list):
    """A chat of four turns, each with a reply that the later rows leave out. Without `joined`, four chats."""
    history, rows = row(200)["input_ids"], []
    for turn, (prompt, reply) in enumerate([(40, 9), (70, 100), (70, 5), (200, 12)]):
        tokens = history[:prompt] + [250 + turn] + row(reply - 1, seed=turn + 1)["input_ids"]
        rows.append((tokens, [0] * prompt + [1] * reply))
    ids, masks = zip(*change(rows), strict=True)
    chats = pa.array([0 if joined else turn for turn in range(len(ids))], pa.uint64())
    table = pa.table({"input_ids": list(ids), "loss_mask": list(masks), "conversation": chats})
    with pa.ipc.new_stream(path := folder / f"{joined}.arrow", table.schema) as file:
        file.write_table(table)
    return path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["ministral", "qwen3_5"])
@pytest.mark.parametrize(
    "drafter",
    [
        {"window": 0, "arch": "dflash2", "loss": "ce,kl"},
        {"window": 20, "full_layers": [], "host_staging": True},
    ],
)
def test_turns_that_share_a_prefix_pay_for_it_once_and_train_as_apart(settings, tmp_path, device, family, drafter):
    save_tiny_model(family, tmp_path / "target", eos_token_id=None)
    chosen = settings | drafter | {"target": tmp_path / "target", "device": device, "mask_token_id": 255}
    chosen |= {"steps": 1, "accumulate": 1, "held_out": 0, "clip": 0, "anchors": 64}
    packed = {"data": write_turns(tmp_path, joined=False), "batch_tokens": 512, "anchors": 128}
    apart = blockdraft.train(out=tmp_path / "apart", **chosen | packed)
    tree = blockdraft.train(out=tmp_path / "tree", **chosen | {"data": write_turns(tmp_path, joined=True)})

    assert (apart["tokens"], tree["tokens"], tree["data"]["shared_tokens"]) == (506, 506 - 180, 180)
    assert (tree["data"]["rows"], tree["data"]["tokens"], tree["data"]["micro_batches"]) == (4, 506, 1)
    tolerance = 1e-4 if device == "cpu" else 5e-2
    assert losses(tmp_path / "tree") == pytest.approx(losses(tmp_path / "apart"), rel=tolerance)
    expected = gradients(tmp_path / "apart")
    assert (gradients(tmp_path / "tree") - expected).norm() < tolerance * expected.norm()


def test_a_tree_trains_alike_on_any_workers_and_resumes(settings, tmp_path):
    chosen = settings | {"data": [write_turns(tmp_path, joined=True), settings["data"]], "held_out": 0, "steps": 14}
    chosen |= {"mask_token_id": 255}
    assert blockdraft.train(out=tmp_path / "one", **chosen)["data"]["shared_tokens"] == 180
    blockdraft.train(out=tmp_path / "several", target_devices="cpu,cpu", drafter_devices="cpu,cpu", **chosen)
    assert losses(tmp_path / "several") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    blockdraft.train(out=tmp_path / "resumed", **chosen | {"save_every": 7})
    shutil.rmtree(checkpoints(tmp_path / "resumed")[-1])
    assert blockdraft.train(out=tmp_path / "resumed", **chosen)["resumed_from"] > 0
    assert_same_state(tmp_path / "one", tmp_path / "resumed")


@pytest.mark.parametrize(("position", "turns"), [(150, [1]), (205, [3]), (55, [1, 2, 3]), (3, [0, 1, 2, 3])])
def test_a_turn_that_is_not_finite_costs_no_other_turn(settings, target, tmp_path, position, turns):
    poisoned = shutil.copytree(target, tmp_path / "poisoned")
    tensors = load_file(poisoned / "model.safetensors")
    tensors["model.embed_tokens.weight"][254] = torch.inf
    save_file(tensors, poisoned / "model.safetensors")

    def with_poison(rows):
        for turn in turns:
            rows[turn][0][position] = 254
        return rows

    def without_them(rows):
        return [each for turn, each in enumerate(rows) if turn not in turns]

    chosen = settings | {"target": poisoned, "held_out": 0, "mask_token_id": 255, "anchors": 128}
    chosen |= {"steps": 1, "accumulate": 1}
    summary = blockdraft.train(out=tmp_path / "run", **chosen | {"data": write_turns(tmp_path, True, with_poison)})
    named = [int(name.split()[1]) - 1 for name in summary["rows_left_out"] if name.startswith("Row")]
    assert named == turns
    if len(turns) == 4:
        assert summary["tokens"] == 0
        return
    clean = {"data": write_turns(tmp_path, False, without_them), "batch_tokens": 512}
    blockdraft.train(out=tmp_path / "clean", **chosen | clean)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "clean"), rel=1e-4)
