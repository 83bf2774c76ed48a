"""What one run does, and what it refuses."""

import json
import shutil
from pathlib import Path

import blockdraft
import pytest
import torch
import yaml
from blockdraft.console import ProgressBar
from blockdraft.engine import engine
from blockdraft.errors import UserError
from runs import (
    assert_same_state,
    checkpoints,
    command,
    finish,
    flags,
    metrics,
    start,
    write_lines,
    write_rows,
)
from safetensors.torch import load_file, save_file
from tiny_models import reference, save_tiny_model


def greedy_rows(model, count, length, seed=0):
    prompts = torch.randint(3, 250, [count, 6], generator=torch.Generator().manual_seed(seed))
    ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=length, do_sample=False)
    return [{"input_ids": row.tolist(), "loss_mask": [0] * 6 + [1] * length} for row in ids]


def test_the_command_leaves_every_promised_file_and_figure(settings, tmp_path):
    out = tmp_path / "run"
    result = json.loads(command("train", *flags(settings), "--out", out, "--json").stdout)
    assert (result["steps"], result["resumed_from"], result["drafter"]) == (8, 0, str(out / "drafter"))
    workers = [(each["role"], each["device"], each["micro_batches"]) for each in result["workers"]]
    assert workers == [("target", "cpu", 24), ("drafter", "cpu", 24)]
    assert result["problems"] == []
    assert result["lookup_acceptance_length"] >= 1

    lines = metrics(out)
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, 9))
    assert [line["step"] for line in lines if "acceptance_length" in line] == [0, 2, 4, 6, 8]
    assert lines[-1]["acceptance_length"] == result["acceptance_length"]
    assert [folder.name for folder in checkpoints(out)] == ["step-00000004", "step-00000006", "step-00000008"]
    assert {"config.json", "model.safetensors", "README.md"} == {path.name for path in (out / "drafter").iterdir()}
    assert (out / "report.html").exists()

    command("train", "--config", out / "config.yaml", "--out", tmp_path / "again")
    assert_same_state(out, tmp_path / "again")


def test_a_memorised_row_is_accepted_whole_and_the_gap_is_reported(settings, tmp_path, capsys):
    model = save_tiny_model("llama", tmp_path / "target", eos_token_id=None)
    rows = greedy_rows(model, 4, 33)
    changes = {"target": tmp_path / "target", "data": write_lines(tmp_path / "one.jsonl", rows[:1]), "anchors": 64}
    changes |= {"eval_data": write_lines(tmp_path / "others.jsonl", rows[1:]), "max_new_tokens": 33}
    summary = blockdraft.train(out=tmp_path / "run", **settings | changes | {"steps": 120, "accumulate": 1, "lr": 5e-3})
    assert summary["training_acceptance_length"] == 4
    assert summary["agreement"] == 1
    warnings = capsys.readouterr().err
    assert "--eval-data is unlike the training data, or the drafter is memorising" in " ".join(warnings.split())
    assert "The target agrees with only" not in warnings

    decoded = blockdraft.generate(
        tmp_path / "target",
        rows[0]["input_ids"][:6],
        drafter=summary["drafter"],
        max_new_tokens=33,
    )
    assert (decoded.tokens, decoded.rounds) == (rows[0]["input_ids"][6:], 8)


def test_replies_by_someone_else_are_warned_of(settings, tmp_path, capsys):
    assert blockdraft.train(out=tmp_path, **settings | {"steps": 1})["agreement"] < 0.1
    assert "someone else wrote them" in " ".join(capsys.readouterr().err.split())


def test_evaluating_on_training_prompts_is_not_called_held_out(settings, rows, tmp_path, capsys):
    too_long = write_lines(tmp_path / "long.jsonl", [{"input_ids": [5] * 50}])
    changes = {"steps": 1, "eval_data": [rows, too_long], "batch_tokens": 14}
    assert not blockdraft.train(out=tmp_path / "run", **settings | changes)["held_out"]
    warnings = capsys.readouterr().err
    assert "40 of the 41 prompts of --eval-data are in the training data" in warnings
    assert "1 prompts of --eval-data are left out" in warnings


def test_an_evaluation_keeps_to_its_tokens(settings, tmp_path):
    summary = blockdraft.train(out=tmp_path, **settings | {"steps": 1, "held_out": 0.5, "eval_tokens": 40})
    assert (summary["data"]["held_out_prompts"], len(summary["sample"]["reply"])) == (8, 5)


def test_prompts_alone_get_the_targets_replies(settings, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7 + index]} for index in range(20)])
    summary = blockdraft.train(out=tmp_path / "run", **settings | {"data": prompts})
    assert (summary["agreement"], summary["data"]["tokens"], summary["held_out"]) == (1, 18 * 15, True)


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_cached_features_change_no_bit(settings, tmp_path, place, capsys):
    settings = settings | {"epochs": 3, "steps": None}
    blockdraft.train(out=tmp_path / "plain", **settings)
    blockdraft.train(out=tmp_path / "cached", cache_features=place, **settings)
    assert "GiB" in next(line for line in capsys.readouterr().err.splitlines() if "--cache-features" in line)
    assert_same_state(tmp_path / "plain", tmp_path / "cached")


def test_updates_too_small_for_bf16_add_up(settings, tmp_path):
    blockdraft.train(out=tmp_path, **settings | {"precision": "bf16", "lr": 5e-4, "steps": 60, "accumulate": 1})
    assert (load_file(tmp_path / "drafter/model.safetensors")["norm.weight"] != 1).float().mean() > 0.5


def test_taps_of_zeros_stop_the_run(settings, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "hollow")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"].zero_()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"Row \d+ of .* gives only zeros in the target's layer 2"):
        blockdraft.train(out=tmp_path / "run", **settings | {"target": folder, "taps": [2]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 33}, "--block-size must be from 2 to 32"),
        ({"steps": 0}, "--steps must be from 1"),
        ({"steps": 1.5}, "--steps cannot be 1.5"),
        ({"lr": float("nan")}, "--lr must be a finite number"),
        ({"taps": "1,4"}, "taps layer 4"),
        ({"taps": "2,1"}, "--taps must ascend"),
        ({"taps": "one"}, "--taps cannot be"),
        ({"window": 8, "full_layers": "2"}, "--full-layers names layer 2"),
        ({"causal": "some"}, "--causal must be one of none, sliding, all"),
        *[({"loss": text}, "--loss takes") for text in ("", "mse", "ce:", "ce:-1", "kl:nan", "kl,kl", "ce:1x")],
        ({"mask_token_id": 256}, "outside the vocabulary"),
        ({"drafter_devices": "cpu,tpu"}, 'Unknown device "tpu"'),
        ({"learning_rate": 1}, "There is no setting learning_rate"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        blockdraft.train(out=tmp_path / "run", **settings | changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2, 256], "loss_mask": [0, 1, 1]}, "256"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 0]}, "train"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, "train"),
    ],
)
def test_useless_data_is_refused_and_the_folder_stays_usable(settings, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        blockdraft.train(out=tmp_path / "run", **settings | {"data": write_lines(tmp_path / "bad.jsonl", [row])})
    assert blockdraft.train(out=tmp_path / "run", **settings | {"steps": 1})["finished"]


@pytest.mark.parametrize("name", ["thesis.txt", "run.json", "config.yaml"])
def test_a_folder_that_holds_something_else_is_left_alone(settings, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"holds {name}"):
        blockdraft.train(out=tmp_path, **settings)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_warm_start_keeps_its_shape_and_its_target(settings, tmp_path):
    drafter = blockdraft.train(out=tmp_path / "first", **settings | {"window": 16, "causal": "sliding"})["drafter"]
    warm = settings | {"init": drafter, "layers": None, "block_size": 6}
    resolved = blockdraft.train(out=tmp_path / "second", **warm)["settings"]
    assert [resolved[name] for name in ("layers", "block_size", "window", "causal")] == [2, 6, 16, "sliding"]
    with pytest.raises(UserError, match="--layers cannot change"):
        blockdraft.train(out=tmp_path / "third", **warm | {"layers": 3})
    save_tiny_model("qwen3", tmp_path / "wider", hidden_size=96)
    with pytest.raises(UserError, match="made for another target"):
        blockdraft.train(out=tmp_path / "third", **warm | {"target": tmp_path / "wider"})


def test_rows_longer_than_a_micro_batch_are_not_cut(settings, tmp_path, capsys):
    data = write_rows(tmp_path / "long.jsonl", count=3, lengths=(70, 90))
    assert blockdraft.train(out=tmp_path / "run", **settings | {"data": data})["data"]["cut_rows"] == 0
    assert "rows are cut" not in capsys.readouterr().err


def test_a_flag_wins_over_the_keys_that_would_override_it(target, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "steps: 3\nweighting: dpace\neval_data: absent.jsonl\ndrafter_devices: [cuda:7]\n"
    )
    words = [
        "--config",
        tmp_path / "config.yaml",
        "--epochs",
        2,
        "--gamma",
        3,
        "--held-out",
        0.1,
        "--device",
        "cpu",
        "--json",
    ]
    resolved = json.loads(command("plan", "--target", target, *words).stdout)["settings"]
    assert (resolved["steps"], resolved["epochs"], resolved["drafter_devices"]) == (None, 2, None)
    assert resolved["weighting"] == "decay"


def test_every_command_takes_the_shared_flags(target, rows, tmp_path):
    shared = ["--device", "cpu", "--precision", "fp32", "--kernels", "portable", "--seed", 1, "--max-new-tokens", 3]
    result = command("prepare", "--target", target, "--data", rows, "--out", tmp_path, "--json", *shared)
    assert json.loads(result.stdout)["rows"] == 40


def test_a_trace_replaces_only_a_trace(target, tmp_path):
    words = ["trace", "--target", target, "--tokens", "1,2", "--device", "cpu", "--out"]
    assert [command(*words, tmp_path / "trace").exit_code for _ in range(2)] == [0, 0]
    weights = shutil.copy(target / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match="no earlier trace"):
        command(*words, weights)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_config_file(target, tmp_path, encoding):
    text = (
        f"target: {target}\r\nblock-size: 8\r\nlr: 1e-4\r\ntaps: [0, 2]\r\nlayers: 3\r\ngraphs: no\r\ndevice: cpu\r\n"
    )
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    resolved = json.loads(command("plan", "--config", tmp_path / "config.yaml", "--layers", 1, "--json").stdout)[
        "settings"
    ]
    assert [resolved[name] for name in ("block_size", "lr", "taps", "layers", "graphs")] == [8, 1e-4, [0, 2], 1, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (yaml.safe_dump({"learning_rate": 1}), "unknown key learning_rate"),
        ("lr: 1\nlr: 2", "lr is given twice"),
        ("- lr", "name: value"),
        ("lr: [", "not valid YAML"),
        ("lr: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused(target, tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        command("plan", "--target", target, "--config", tmp_path / "config.yaml")


def test_time_is_broken_down_and_no_hidden_states_are_stored(settings, tmp_path):
    prompts = write_lines(tmp_path / "p.jsonl", [{"input_ids": [5, 6, 7 + n]} for n in range(20)])
    summary = blockdraft.train(out=tmp_path / "run", **settings | {"data": prompts, "cache_dir": tmp_path / "cache"})
    assert all(summary["stage_seconds"][stage] > 0 for stage in ("data", "start", "training"))
    assert all(worker["busy_seconds"] > 0 for worker in summary["workers"])
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 50_000


def test_a_tilde_means_the_home_folder(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    blockdraft.train(out="~/run", **settings | {"cache_dir": "~/cache", "steps": 1})
    assert (tmp_path / "run/report.html").exists()
    assert (tmp_path / "cache").exists()
    assert not (tmp_path / "~").exists()


def test_a_mistake_exits_2_without_a_traceback(settings, tmp_path):
    errors = finish(start(settings | {"block_size": 33}, tmp_path / "run"), status=2)
    assert "--block-size must be" in errors
    assert "Traceback" not in errors


def test_tap_1_is_the_output_of_the_second_layer(tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "target")
    words = ["--target", tmp_path / "target", "--tokens", "4,5,6", "--taps", 1, "--device", "cpu"]
    command("trace", *words, "--out", tmp_path / "trace")
    expected = reference(model, [4, 5, 6])[0].unflatten(1, (-1, model.config.hidden_size))[:, 1]
    torch.testing.assert_close(load_file(tmp_path / "trace")["taps"], expected, rtol=1e-4, atol=1e-4)


def test_bench_prints_its_figures():
    sizes = [f"--set={each}" for each in ("batch_tokens=16", "anchors=2", "layers=1", "lr=1e-4")]
    words = ["qwen3-0.6b", "--device", "cpu", "--no-target", "--steps", 1, *sizes, "--json"]
    result = json.loads(command("bench", *words).stdout)
    assert result["tokens_per_second"] * result["step_ms"] == pytest.approx(16_000)
    assert result["peak_gib"] > 0


def test_bench_times_rows_that_are_longer_than_a_micro_batch(settings):
    sizes = [f"--set={each}" for each in ("batch_tokens=16", "anchors=2", "layers=1", "taps=[0]")]
    words = [f"--target={settings['target']}", "--device", "cpu", "--steps", 1, *sizes, "--json"]
    result = json.loads(command("bench", *words, "--row-tokens", 100, "--trained-tokens", 8).stdout)
    assert result["tokens_per_second"] * result["step_ms"] == pytest.approx(100_000)


def test_bench_times_a_model_from_its_config_alone(settings, tmp_path):
    def timed(**keys):
        config = json.loads((settings["target"] / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | keys))
        sizes = [f"--set={each}" for each in ("batch_tokens=16", "anchors=2", "layers=1", "taps=[0]")]
        words = ["--target", tmp_path, "--device", "cpu", "--precision", "fp32", "--steps", 1, *sizes, "--json"]
        return json.loads(command("bench", *words).stdout)

    plain, wider = timed(intermediate_size=128), timed(intermediate_size=256)
    assert plain["workload"] == str(tmp_path)
    assert plain["product_flops"] < wider["product_flops"]
    in_blocks = timed(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert any("block scales" in each for each in in_blocks["plan"]["warnings"])
    with pytest.raises(UserError, match=r"no workload \"qwen3-7b\".*or name a model"):
        command("bench", "qwen3-7b", "--device", "cpu")


def test_the_mixture_workload_has_its_models_sizes():
    shape = engine.workload_shape("qwen3.6-35b-a3b")
    assert (shape["layers"], shape["hidden"], shape["mlp_width"]) == (40, 2048, (8 + 1) * 512)


QUICKSTART = ["--config", "examples/quickstart/config.yaml", "--device", "cpu", "--json"]


def test_the_quick_starts_settings_are_valid(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    assert json.loads(command("plan", *QUICKSTART).stdout)["fits"]


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_quick_start_reaches_its_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    result = json.loads(command("train", *QUICKSTART, "--out", tmp_path / "run", "--cache-dir", tmp_path).stdout)
    assert result["held_out"]
    assert result["initial_acceptance_length"] < result["lookup_acceptance_length"] < 1.6 < result["acceptance_length"]


def test_the_target_that_wrote_the_replies_is_the_one_that_trains(settings, tmp_path, monkeypatch):
    """The first run loads it for the replies, and the second, which finds those cached, for training."""
    loads = []
    monkeypatch.setattr(ProgressBar, "__call__", lambda self, task, done, *_, **__: loads.append((task, done)))
    monkeypatch.setattr(
        "blockdraft.data.writing.reply_progress.ReplyProgress.show", lambda *_: None
    )  # so only training reports its loading
    chosen = settings | {"data": write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [n, 4]} for n in range(3, 30)])}
    blockdraft.train(out=tmp_path / "first", **chosen)
    assert ("Loading the target", 0) not in loads
    blockdraft.train(out=tmp_path / "second", **chosen)
    assert ("Loading the target", 0) in loads
    assert_same_state(tmp_path / "first", tmp_path / "second")
