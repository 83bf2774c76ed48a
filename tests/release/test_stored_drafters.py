"""Drafters that a release wrote draft as they did."""

import pytest
import torch
from release_probes import read, recorded_entries, run_command
from safetensors.torch import load_file

pytestmark = pytest.mark.parametrize(("release", "drafter"), recorded_entries("drafters.json"))


def test_its_logits_are_the_same(recorded, drafter):
    logits = load_file(run_command(read("drafters.json")[drafter]["trace"])["out"])["draft_logits"]
    torch.testing.assert_close(logits, load_file("draft-logits.safetensors")[drafter], rtol=1e-4, atol=1e-4)


def test_the_same_drafts_are_accepted(recorded, drafter):
    """Unlike the logits, this covers the heads that the variants add."""
    for command, expected in read("drafters.json")[drafter]["commands"].items():
        result = run_command(command)
        assert {key: result[key] for key in expected} == expected, command


def test_it_passes_the_check_and_exports_unchanged(recorded, drafter):
    assert run_command(f"check --target target --drafter drafters/{drafter}")["problems"] == []
    run_command(f"export drafters/{drafter} --target target --format {drafter.partition('-')[2]} --out new")
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("new", f"drafters/{drafter}"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
