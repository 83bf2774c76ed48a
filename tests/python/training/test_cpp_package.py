"""The installed CMake package, through the example that uses it."""

import json
import subprocess
from pathlib import Path

import pytest
from runs import command, flags, losses

ROOT = Path(__file__).parents[3]


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(not (ROOT / "build/libblockdraft_engine.a").exists(), reason="needs the engine built in build/")
def test_the_example_trains_as_the_command_does(settings, tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "prefix", "--component", "cpp")
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    run("cmake", "--build", tmp_path)

    own = {name: value for name, value in settings.items() if name not in ("data", "max_new_tokens")}
    (tmp_path / "settings.json").write_text(json.dumps(own | {"out": tmp_path / "cpp"}, default=str))
    summary = json.loads(run(tmp_path / "train_from_rows", tmp_path / "settings.json", settings["data"]))
    assert summary["steps"] == settings["steps"]
    assert (tmp_path / "cpp/drafter/model.safetensors").exists()

    assert command("train", *flags(settings), "--out", tmp_path / "python").exit_code == 0
    assert losses(tmp_path / "cpp") == pytest.approx(losses(tmp_path / "python"), rel=1e-5)
