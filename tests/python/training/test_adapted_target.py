"""Runs and replies for a target with a LoRA adapter."""

import json
import shutil

import blockdraft
import pytest
import yaml
from blockdraft.errors import UserError
from peft_adapters import save_adapter
from runs import command, flags, losses, write_lines


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def change_alpha(adapter):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 60}))


def test_a_run_trains_as_on_the_merged_model_and_resumes_only_with_its_adapter(settings, tmp_path):
    adapter, settings = tmp_path / "adapter", settings | {"steps": 3}
    save_adapter(settings["target"], adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    command("train", *flags(settings), "--adapter", adapter, "--out", tmp_path / "run")
    blockdraft.train(out=tmp_path / "reference", **settings | {"target": tmp_path / "merged"})
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "reference"), rel=1e-4)

    config = shutil.copy(tmp_path / "run/config.yaml", tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["adapter"] == str(adapter)
    again = command("train", "--config", config, "--out", tmp_path / "run", "--json")
    assert json.loads(again.stdout)["resumed_from"] == 3
    moved = shutil.copytree(adapter, tmp_path / "moved")
    assert blockdraft.train(out=tmp_path / "run", **settings | {"target": moved})["resumed_from"] == 3

    change_alpha(moved)
    save_adapter(settings["target"], adapter, seed=1)
    for other in (None, moved, adapter):
        with pytest.raises(UserError, match="--target has other content"):
            blockdraft.train(out=tmp_path / "run", adapter=other, **settings)


def test_a_run_that_ignored_the_adapter_beside_its_base_does_not_resume_with_it(settings, tmp_path):
    settings = settings | {"target": shutil.copytree(settings["target"], tmp_path / "both"), "steps": 1}
    blockdraft.train(out=tmp_path / "run", **settings)
    save_adapter(settings["target"], settings["target"])
    with pytest.raises(UserError, match="began on a target with no adapter merged"):
        blockdraft.train(out=tmp_path / "run", **settings)
    (settings["target"] / "adapter_config.json").unlink()
    assert blockdraft.train(out=tmp_path / "run", **settings)["resumed_from"] == 1


def test_cached_replies_belong_to_one_adapter(settings, tmp_path):
    data = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": [5 + row, 9, 11]} for row in range(6)])
    settings = settings | {"data": data, "steps": 1, "held_out": 0, "cache_dir": tmp_path / "cache"}
    adapter = tmp_path / "adapter"

    def rows(run, **adapted):
        blockdraft.train(out=tmp_path / run, **settings | adapted)
        return json.loads((tmp_path / run / "run.json").read_text())["identity"]["data"]["rows"]

    save_adapter(settings["target"], adapter)
    seen = [rows("base"), rows("first", adapter=adapter)]
    save_adapter(settings["target"], adapter, seed=1)
    seen.append(rows("retrained", adapter=adapter))
    change_alpha(adapter)
    assert len({*seen, rows("rescaled", adapter=adapter)}) == 4


def test_decoding_takes_the_adapter_as_a_keyword(target, tmp_path):
    save_adapter(target, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    options = {"prompt": [5, 9, 11], "max_new_tokens": 12, "device": "cpu"}
    expected = blockdraft.generate(tmp_path / "merged", **options).tokens
    assert blockdraft.generate(target, adapter=tmp_path / "adapter", **options).tokens == expected
    assert blockdraft.generate(target, **options).tokens != expected
