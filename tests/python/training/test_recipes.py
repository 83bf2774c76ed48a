"""Which of flags, --config, a run's record, a recipe and the defaults decides a setting."""

import json
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import blockdraft
import pyarrow as pa
import pytest
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings import TrainSettings
from blockdraft.settings.schema import settings_of
from blockdraft.training import recipes
from runs import assert_same_state, checkpoints, command, losses

SHAPE = recipes.Shape(hidden=576, layers=30, mlp_width=1536, batch_tokens=4096)


def planned(target, *words):
    return json.loads(command("plan", "--target", target, "--device", "cpu", "--json", *words).stdout)["settings"]


@pytest.fixture
def opinionated(monkeypatch):
    """In place of `best`, whose numbers these tests must not pin."""
    values = {"arch": "dflash2", "layers": 3, "taps": [0, 2], "mlp_width": 24, "weighting": "dpace", "steps": 7}
    monkeypatch.setitem(recipes.RECIPES, "best", lambda shape: values | {"optimizer": "muon", "warmup": 0.5})


@pytest.mark.parametrize("name", ["none", "paper", "best"])
def test_a_recipe_is_planned_alike_by_flag_and_by_keyword(target, name):
    resolved = planned(target, "--recipe", name)
    assert resolved == blockdraft.plan(target, device="cpu", recipe=name, optimizer=None)["settings"]
    assert resolved["arch"] == ("dflash2" if name == "best" else "dflash")
    assert resolved["optimizer"] == ("adamw" if name == "paper" else "muon")


def test_the_paper_is_its_file_over_the_engines_defaults(target):
    resolved = planned(target, "--recipe", "paper")
    paper = recipes.paper(SHAPE) | {"recipe": "paper"}
    assert resolved == engine.plan(resolved | asdict(TrainSettings(**paper)), None)["settings"]
    from_file = planned(target, "--config", Path(__file__).parents[3] / "recipes/paper.yaml")
    assert from_file == resolved


def test_flags_win_over_the_file_and_that_over_the_recipe(target, tmp_path, opinionated):
    (tmp_path / "config.yaml").write_text("recipe: best\nlayers: 2\nmlp_width: 16\n")
    resolved = planned(target, "--config", tmp_path / "config.yaml", "--layers", 1, "--warmup", TrainSettings.warmup)
    assert [resolved[name] for name in ("layers", "mlp_width", "taps", "warmup")] == [1, 16, [0, 2], 0.04]


def test_a_given_setting_wins_over_its_rival_in_a_recipe(target, opinionated):
    resolved = planned(target, "--recipe", "best", "--gamma", 3, "--epochs", 2)
    assert (resolved["weighting"], resolved["steps"]) == ("decay", None)


@pytest.mark.parametrize(("recipe", "optimizer"), [("none", "adamw"), ("best", "adamw"), ("paper", "muon")])
def test_the_rate_follows_the_optimizer_that_is_in_force(target, recipe, optimizer):
    words = ("--recipe", recipe, "--optimizer", optimizer)
    assert planned(target, *words)["lr"] == recipes.learning_rate(optimizer, SHAPE)
    assert planned(target, *words, "--lr", 0.5)["lr"] == 0.5


def test_muons_rate_falls_for_wider_targets_and_does_not_rise_for_narrower():
    rates = [recipes.learning_rate("muon", recipes.Shape(hidden, 30, 1536, 4096)) for hidden in (64, 576, 5120)]
    assert rates[0] == rates[1] > rates[2]


def test_help_gives_the_defaults_of_a_new_run():
    shown = {field.name: about.for_new_runs for field, about in settings_of(TrainSettings)}
    for name, value in recipes.defaults(SHAPE).items():
        assert shown[name] == value if isinstance(value, str) else shown[name], name
    text = command("train", "--help").stdout
    assert "muon" in text and "default: adamw" not in text


def test_the_drafter_of_init_keeps_its_shape(settings, target, tmp_path, opinionated):
    for arch, expected in (("dflash", "dflash2"), ("dspark", "dspark")):
        first = blockdraft.train(out=tmp_path / arch, **settings | {"arch": arch, "steps": 1})
        resolved = planned(target, "--recipe", "best", "--init", first["drafter"])
        assert (resolved["arch"], resolved["warmup"]) == (expected, 0.5)
        assert all(resolved[name] == first["settings"][name] for name in ("layers", "taps", "mlp_width", "block_size"))


def test_adapt_needs_a_drafter_and_has_the_replies_written_again(settings, tmp_path):
    with pytest.raises(UserError, match="Name it with --init"):
        blockdraft.train(out=tmp_path / "run", recipe="adapt", **settings)
    first = blockdraft.train(out=tmp_path / "first", **settings | {"steps": 1, "lr": None})
    chosen = settings | {"steps": 1, "lr": None, "recipe": "adapt", "init": first["drafter"]}
    adapted = blockdraft.train(out=tmp_path / "run", **chosen)
    assert adapted["agreement"] == 1 and adapted["settings"]["lr"] == first["settings"]["lr"]
    assert 0.1 < blockdraft.train(out=tmp_path / "half", regenerate_share=0.5, **chosen)["agreement"] < 0.9


def test_conversations_that_were_written_again_are_trained_on_more_often(settings, tmp_path):
    settings = settings | {"steps": 1, "held_out": 0, "regenerate_share": 0.25}
    summary = blockdraft.train(out=tmp_path / "run", **settings)
    [file] = (tmp_path / "run").rglob("*.arrow")
    conversations = pa.ipc.open_stream(file).read_all()["conversation"].to_pylist()
    assert set(Counter(conversations).values()) == {1, 3}
    assert summary["data"]["rows"] == len(conversations)
    assert (
        blockdraft.plan(**settings)["data"]["tokens"]
        > 1.2 * blockdraft.plan(**settings | {"regenerate_share": 0})["data"]["tokens"]
    )


@pytest.mark.parametrize(
    ("words", "labels"),
    [
        ("", "data"),
        ("--regenerate-share 1", "data"),
        ("--regenerate-share 0", "target"),
        ("--regenerate-share 0.25 --labels data", "data"),
    ],
)
def test_labels_are_the_targets_where_some_replies_are_not(target, words, labels):
    assert planned(target, *words.split())["labels"] == labels


def test_a_run_keeps_what_it_began_with(settings, tmp_path, monkeypatch, opinionated):
    blockdraft.train(out=tmp_path / "whole", **settings | {"recipe": "best", "optimizer": None, "lr": None, "seed": 3})
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(checkpoints(resumed)[-1])
    monkeypatch.setitem(recipes.RECIPES, "best", lambda shape: {"optimizer": "adamw", "window": 8, "clip": 0.1})
    bare = {name: settings[name] for name in ("target", "data", "device", "cache_dir", "max_new_tokens")}
    assert blockdraft.train(out=resumed, **bare)["resumed_from"] == 6
    assert_same_state(tmp_path / "whole", resumed)
    with pytest.raises(UserError, match="--layers was 2 and is now 1"):
        blockdraft.train(out=resumed, layers=1, **bare)


def test_a_record_that_lacks_a_setting_has_the_engines_default(settings, tmp_path, monkeypatch):
    chosen = settings | {"steps": 1}
    blockdraft.train(out=tmp_path, schedule="cosine", **chosen)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["identity"]["schedule"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    monkeypatch.setitem(recipes.RECIPES, "none", lambda shape: {"schedule": "wsd"})
    assert blockdraft.train(out=tmp_path, **chosen)["settings"]["schedule"] == "cosine"
    with pytest.raises(UserError, match='--schedule was "cosine"'):
        blockdraft.train(out=tmp_path, schedule="wsd", **chosen)


def test_bench_takes_a_recipe_only_when_asked(monkeypatch, opinionated):
    def asked(*words):
        def stop(workload, settings, *options):
            raise InterruptedError(settings)

        monkeypatch.setattr(engine, "Benchmark", stop)
        with pytest.raises(InterruptedError) as stopped:
            command("bench", "qwen3-8b", "--device", "cpu", "--set", "layers=1", *words)
        return stopped.value.args[0]

    assert not asked().keys() & {"optimizer", "lr", "arch", "weighting"}
    assert asked("--recipe", "best").items() >= {"layers": 1, "arch": "dflash2", "optimizer": "muon"}.items()
    with pytest.raises(UserError, match="--recipe must be one of"):
        command("bench", "qwen3-8b", "--recipe", "worst")


def test_sampling_the_head_changes_the_gradient_but_not_the_loss_nor_a_small_vocabularys_run(settings, tmp_path):
    def losses_with(samples):
        blockdraft.train(out=tmp_path / str(samples), **settings | {"steps": 3, "head_samples": samples})
        return losses(tmp_path / str(samples))

    exact, sampled = losses_with(0), losses_with(4)  # the vocabulary has 256 tokens
    assert sampled[0] == exact[0] and sampled[-1] != exact[-1]
    assert losses_with(5) == exact
