"""The one schema of settings, and what the engine makes of it."""

import json
import math
import re
from dataclasses import asdict

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings import Compute, ReplySettings, SamplingSettings, TrainSettings, flag_of
from blockdraft.settings.schema import Choices, settings_of
from tiny_models import save_tiny_model

ABOUT = {field.name: about for group in (Compute, TrainSettings) for field, about in settings_of(group)}


def values_out_of_limits():
    for group in (Compute, TrainSettings):
        for field, about in settings_of(group):
            if isinstance(about.limits, Choices):
                yield group, field.name, "other"
            elif field.type in (int, float, int | None, float | None):
                yield group, field.name, about.limits.least - 1
                if about.limits.most < 2**62:
                    yield group, field.name, about.limits.most + 1


def test_the_engine_has_the_same_settings_and_defaults():
    assert {entry["name"]: entry["default"] for entry in engine.train_schema()} == asdict(TrainSettings())


@pytest.mark.parametrize(("group", "name", "value"), list(values_out_of_limits()))
def test_python_and_the_engine_both_refuse_a_value_out_of_limits(target, group, name, value):
    with pytest.raises(UserError, match=f"{flag_of(name)} must be"):
        group(**{name: value})
    with pytest.raises(UserError, match=f"{flag_of(name)} must be"):
        engine.plan({"target": str(target), "device": "cpu", name: value}, None)


@pytest.mark.parametrize(
    ("name", "least", "below"),
    [("max_new_tokens", 1, 0), ("temperature", 0, -0.1), ("top_k", 0, -1), ("top_p", 0.01, 0)],
)
def test_a_server_and_the_engine_get_the_same_sampling_limits(target, name, least, below):
    model = engine.Target(target, Compute(device="cpu").backend())
    request = SamplingSettings(**{"max_new_tokens": 1, name: least}).for_engine([], 0)
    assert len(engine.decode(model, None, 0, [1], request, lambda tokens: None)["tokens"]) == 1
    with pytest.raises(UserError, match=flag_of(name)):
        ReplySettings(**{name: below})
    with pytest.raises(UserError, match=flag_of(name)):
        engine.decode(model, None, 0, [1], request | {name: below}, lambda tokens: None)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["temperature", "top_p", "server_timeout"])
def test_a_number_must_be_finite(name, value):
    with pytest.raises(UserError, match=f"{flag_of(name)} must be a finite number"):
        ReplySettings(**{name: value})


def test_arch_lists_the_engines_variants():
    assert sorted(ABOUT["arch"].limits.names) == sorted(engine.variant_names())


@pytest.mark.parametrize("kernels", ["reference", "twins"])
def test_the_reference_kernels_have_two_names(target, kernels):
    backend = Compute(device="cpu", kernels=kernels).backend()
    engine.Target(target, backend).forward([[1, 2]])
    assert backend.paths() and all(path.startswith("plain ATen") for path in backend.paths().values())


def test_the_defaults_that_help_describes_are_those_that_the_engine_resolves(tmp_path):
    """On a hybrid target with a hidden size of 4096. A plan reads only its config."""
    save_tiny_model("qwen3_5", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config |= {"hidden_size": 4096, "num_hidden_layers": 16, "layer_types": text_config["layer_types"][:4] * 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    resolved = blockdraft.plan(tmp_path, gpus="1xH200")["settings"]
    resolved["anchors"] = resolved["batch_tokens"] / resolved["anchors"]
    for name in ("layers", "block_size", "window", "anchors", "accumulate", "gamma"):
        assert resolved[name] == int(re.search(r"Default: \D*(\d+)", ABOUT[name].description)[1]), name
