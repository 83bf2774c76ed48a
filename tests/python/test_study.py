"""What the study decides by itself, without training anything."""

import runpy
from argparse import Namespace
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def script():
    return Namespace(**runpy.run_path(Path(__file__).parents[2] / "bench" / "study.py"))


@pytest.mark.parametrize(
    ("ahead", "expected"),
    [
        ({"dpace": 2.19}, []),
        ({"dpace": 2.21, "256 anchors": 2.3}, ["dpace", "256 anchors"]),
        ({"kl": 2.3, "lk": 2.5, "0.1 ce + 0.9 tv": 2.4}, ["lk"]),
        ({"dspark": 3, "dpace, muon": 3}, []),
    ],
)
def test_a_winner_is_the_best_single_change_beyond_twice_the_noise(script, ahead, expected):
    chains = dict.fromkeys(script.ARMS, 2) | {"paper, seed 1": 1.9} | ahead
    assert script.winners({name: {"chain": chain} for name, chain in chains.items()}) == expected


def test_a_study_resumes_only_with_its_own_options(script, tmp_path):
    def claim(**changes):
        options = {"out": tmp_path / "study", "data": ["a.jsonl"], "seconds": 7.0, "max_new_tokens": 8, "jobs": 4}
        script.Study(Namespace(**options | changes)).claim_folder()

    claim()
    with pytest.raises(SystemExit, match="other options"):
        claim(seconds=60.0)
    claim(jobs=1)
