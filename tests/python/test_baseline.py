"""The PyTorch baseline's two halves, at toy size and uncompiled."""

import importlib.util
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "bench" / "baseline.py"


@pytest.fixture(scope="module")
def baseline():
    spec = importlib.util.spec_from_file_location("baseline", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def toy(baseline, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    torch.manual_seed(0)
    sizes = {"hidden": 32, "mlp": 48, "vocabulary": 50, "layers": 4, "heads": 8, "drafter_heads": 8, "taps": (0, 2)}
    return baseline.Workload(**sizes, drafter_layers=2, window=6, tokens=12, anchors=11, block_size=4)


def test_the_target_returns_its_taps(baseline, toy):
    step = baseline.build("target", toy, "cpu")
    assert step().shape == (1, 12, 2 * 32)
    assert step().equal(step())


def test_the_drafter_learns(baseline, toy):
    step = baseline.build("drafter", toy, "cpu")
    losses = [step().item() for _ in range(12)]  # every position is an anchor, so each step sees the same batch
    assert losses[-1] < losses[0]


def test_the_drafters_have_the_published_sizes(baseline):
    baseline.skip_package_init("specforge.modeling.draft")
    from specforge.modeling.draft.dflash import DFlashDraftModel

    for name, published in {"qwen3.6-27b": 1_730_213_120, "qwen3-8b": 1_048_626_432}.items():
        with torch.device("meta"):
            assert DFlashDraftModel(baseline.drafter_config(baseline.WORKLOADS[name])).num_parameters() == published
