"""Runs that earlier format versions stored must resume. Each folder in stored/ lacks its run's last checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
from runs import command, losses
from safetensors.torch import load_file


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda path: path.name)
def test_it_resumes_to_the_losses_and_weights_that_it_had(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    assert '"resumed_from": 4' in command("train", "--config", "config.yaml", "--cache-dir", tmp_path, "--json").stdout
    assert losses(Path("run")) == pytest.approx(losses(stored / "run"), rel=1e-4)
    ours, theirs = (load_file(run / "drafter/model.safetensors") for run in (Path("run"), stored / "run"))
    torch.testing.assert_close(ours, theirs)
