"""vLLM's and SGLang's own config code reads our exports as we do, and other drafters as `check` says that it will."""

import json
import os
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
from blockdraft.export import export_drafter, readers
from blockdraft.export.stored import StoredDrafter, Target
from tiny_models import save_tiny_model
from variant_drafters import ARCHS, save_variant
from zlab_drafters import MASK_TOKEN, REMOVED, ROPE_THETA, TAPS, WINDOW, edit_config, save_zlab_drafter

# Each is a drafter's config, the format that it is exported in, and then an edit that an engine may misread.
CASES = {
    "hf": ({}, "hf", {}),
    "hf-causal": ({"is_causal": True}, "hf", {}),
    "hf-causal-sliding": ({"is_causal": None}, "hf", {}),
    "hf-no-window": ({"layer_types": ["full_attention"] * 2}, "hf", {}),
    "speculators": ({}, "speculators", {}),
    "speculators-causal": ({"is_causal": True, "layer_types": ["sliding_attention"] * 2}, "speculators", {}),
    "nested-causality": ({}, "hf", {"is_causal": REMOVED}),
    "two-causalities": ({}, "hf", {"dflash_config.causal": True}),
    "eagle-ids": ({}, "hf", {"eagle_aux_hidden_state_layer_ids": [2, 3]}),
    "two-bases": ({}, "hf", {"rope_theta": 1e7}),
    "no-base": ({}, "hf", {"rope_theta": REMOVED, "rope_parameters": REMOVED}),
    "speculators-causal-sliding": (
        {},
        "speculators",
        {"sliding_window_non_causal": False, "transformer_layer_config.is_causal": REMOVED},
    ),
}
VARIANTS = [f"{layout}-{arch}" for layout in ("hf", "speculators") for arch in ARCHS]
SLIDING_DSPARK = "sliding-dspark"  # as speculators writes it: bidirectional by a key that neither engine reads
NAMES = [*CASES, *VARIANTS, SLIDING_DSPARK]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_model("qwen3", folder / "target")
    for name, (keys, layout, edit) in CASES.items():
        save_zlab_drafter(folder / "source", **keys)
        edit_config(export_drafter(folder / "source", folder / "target", folder / name, layout).path, edit)
    for name in VARIANTS:
        layout, arch = name.split("-")
        save_variant(arch, folder / arch, folder / "target")
        export_drafter(folder / arch, folder / "target", folder / name, layout)
    window = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
    changes = {f"transformer_layer_config.{key}": value for key, value in window.items()}
    edit_config(shutil.copytree(folder / "dspark", folder / SLIDING_DSPARK), changes)
    return folder


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def readings(request, models):
    engine = request.param
    out, script = models / f"{engine}.json", Path(__file__).with_name(f"read_with_{engine}.py")
    python = Path(os.environ["ENGINES"]) / "venv/bin/python"
    subprocess.run([python, script, out, models / "target", *(models / name for name in NAMES)], check=True)
    return engine, {Path(folder).name: reading for folder, reading in json.loads(out.read_text()).items()}


def test_the_engine_reads_back_our_settings(readings):
    engine, by_name = readings
    ours = {"taps": TAPS, "windows": [WINDOW, 0], "causal": [False] * 2, "rope_theta": ROPE_THETA}
    for name in ["hf", "speculators"] if engine == "vllm" else ["hf"]:
        assert by_name[name].items() >= (ours | {"mask_token": MASK_TOKEN}).items()


@pytest.mark.parametrize("name", NAMES)
def test_check_predicts_the_engine(readings, models, name):
    engine, by_name = readings
    stored = StoredDrafter(models / name, Target.find(models / "target"))
    try:
        predicted = getattr(readers, engine)(stored.config, stored.settings, stored.target)
    except readers.CannotLoad:
        assert by_name[name] is None
        return
    assert by_name[name].items() <= asdict(predicted).items()
    edited = CASES[name][2] if name in CASES else name == SLIDING_DSPARK
    assert edited or predicted == stored.settings
