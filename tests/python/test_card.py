"""The model card: its figures, which follow the drafter through exports, and its upload lines."""

import shlex
import shutil
from pathlib import Path

import pytest
from blockdraft.export import export_drafter, write_model_card
from blockdraft.export.card import read_figures
from zlab_drafters import save_zlab_drafter

RELEASED_CARD = Path(__file__).parents[1] / "release/recorded/323cf19/finished-drafter/README.md"
SUMMARY = {"acceptance_length": 3.0, "lookup_acceptance_length": 1.234, "data": {"longest_row": 4096}}
NEW_ROWS = ("n-gram lookup", "Longest trained row", "Temperature")


@pytest.fixture
def drafter(tmp_path):
    """In a run that wrote its replies at a temperature of 0.7."""
    save_zlab_drafter(tmp_path / "run" / "drafter")
    (tmp_path / "run" / "metrics.jsonl").touch()
    (tmp_path / "run" / "config.yaml").write_text("temperature: 0.7\n")
    return tmp_path / "run" / "drafter"


def uploads(card):
    return [shlex.split(line)[3:] for line in card.read_text().splitlines() if line.startswith("hf upload USER/REPO ")]


@pytest.mark.parametrize("layout", ["hf", "speculators", "gguf"])
def test_lookup_temperature_and_longest_row_outlast_two_exports(target, drafter, tmp_path, layout):
    write_model_card(drafter, target, SUMMARY)
    first = export_drafter(drafter, target, tmp_path / "first")
    second = export_drafter(first.path, target, tmp_path / "second", layout)
    for card in (drafter / "README.md", second.card):
        assert all(row in card.read_text() for row in ("no drafter | 1.23 |", "tokens | 4,096 |", "wrote | 0.7 |"))


@pytest.mark.parametrize("figures", [{"temperature": 0.0}, {"settings": {"temperature": 0.0}}])
def test_a_temperature_that_is_passed_in_wins_even_if_it_is_0(target, drafter, figures):
    write_model_card(drafter, target, figures)
    assert "wrote | 0 |" in (drafter / "README.md").read_text()


def test_a_card_leaves_out_what_is_not_known(target, drafter):
    (drafter.parent / "metrics.jsonl").unlink()  # the config.yaml is now someone else's
    write_model_card(drafter, target, {"acceptance_length": 3.0, "data": {"rows": 5}})
    text = (drafter / "README.md").read_text()
    assert "| 3.00 |" in text
    assert not any(row in text for row in NEW_ROWS)


def test_a_released_card_keeps_its_figures(target, drafter, tmp_path):
    shutil.copy(RELEASED_CARD, drafter)
    exported = export_drafter(drafter, target, tmp_path / "out")
    assert read_figures(exported.path) == read_figures(RELEASED_CARD.parent)
    assert "training prompts | 1.30 |" in exported.card.read_text()
    assert not any(row in exported.card.read_text() for row in NEW_ROWS)


def test_the_upload_lines_name_the_drafter_and_nothing_beside_it(target, drafter, tmp_path):
    assert uploads(export_drafter(drafter, target, tmp_path / "out").card) == [[".", "."]]
    card = export_drafter(drafter, target, tmp_path / "-it's.gguf", "gguf").card
    assert uploads(card) == [["./-it's.gguf"], [f"./{card.name}", "README.md"]]
