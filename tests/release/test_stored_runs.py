"""Half-finished runs resume to what the version that stored them reached, whatever the defaults are now."""

import shutil
from pathlib import Path

import pytest
import torch
from release_probes import read, run_command, step_metrics
from safetensors.torch import load_file


def assert_same_weights(*drafters):
    """To bf16's precision, since the CPU that recorded them may have rounded differently."""
    torch.testing.assert_close(*(load_file(Path(drafter) / "model.safetensors") for drafter in drafters))


@pytest.mark.parametrize("with_config", [False, True], ids=["the same short command", "its config.yaml"])
def test_a_run_that_relied_on_the_defaults_resumes(recorded, with_config):
    expected = read("training.json")
    summary = run_command("train --config run/config.yaml" if with_config else expected["command"])
    assert summary["resumed_from"] == expected["stopped_after"] < summary["steps"]
    for key, values in expected["metrics"].items():
        assert step_metrics("run", key) == pytest.approx(values, rel=1e-4)
    assert_same_weights("run/drafter", "finished-drafter")


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda path: path.name)
def test_a_run_of_two_workers_resumes_from_each_format_version(stored, tmp_path, monkeypatch):
    """Each folder in stored/ is a finished run that lacks its last checkpoint."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    assert run_command("train --config config.yaml")["resumed_from"] == 4
    assert step_metrics("run", "loss") == pytest.approx(step_metrics(stored / "run", "loss"), rel=1e-4)
    assert_same_weights("run/drafter", stored / "run/drafter")


def test_a_run_gives_its_prompts_from_any_working_directory(recorded, monkeypatch, tmp_path_factory):
    """As they are when the run goes on to its end and records them itself."""
    here = Path.cwd()
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    run_command(f"train --target {here}/target --data {here}/rows --init {here}/run --steps 1 --device cpu --out next")
    monkeypatch.chdir(here)
    run_command("train --config run/config.yaml")
    assert (elsewhere / "next/init/trained-prompts").read_bytes() == Path("run/trained-prompts").read_bytes() != b""
