"""The study, with a tiny model and a step time that stands in for the 27B's."""

import json
import runpy
from argparse import ArgumentTypeError, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tiny_models import save_tiny_model

SMALL = {"layers": 1, "batch_tokens": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def script():
    return Namespace(**runpy.run_path(Path(__file__).parents[2] / "bench" / "study.py"))


def tiny_study(script, tmp_path, baseline_ms=None):
    save_tiny_model("qwen3", tmp_path / "target", eos_token_id=None)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"input_ids": [3 + n, 4, 5]}) + "\n" for n in range(8)))
    sources = {name: [str(prompts)] for name in ("data", "eval_data", "other_data")}
    options = {"max_new_tokens": 6, "eval_prompts": 2, "seeds": 2, "baseline_ms": baseline_ms}
    return script.Study(Namespace(target=str(tmp_path / "target"), out=tmp_path / "study", **sources, **options))


@pytest.mark.parametrize(("baseline_ms", "paper_ms"), [(None, 100), (100, 80)], ids=["measured", "given"])
def test_an_arm_gets_the_steps_that_its_budget_buys_at_its_cost(script, tmp_path, baseline_ms, paper_ms):
    study = tiny_study(script, tmp_path, baseline_ms)
    study.step_ms = lambda settings: {"best": 250, "paper": paper_ms}.get(settings.get("recipe"), 100)
    arms = {"plain": script.Arm(SMALL, budget=0.004), "best": script.Arm(SMALL | {"recipe": "best"}, budget=0.004)}
    with ThreadPoolExecutor(1) as pool:
        rows = script.conduct(study, arms, pool)

    assert [(row["arm"], row["cost"], row["steps"]) for row in rows] == [("plain", "1.00", 6), ("best", "2.50", 2)]
    summary = json.loads((tmp_path / "study/best, seed 1/summary.json").read_text())
    assert (summary["steps"], summary["settings"]["seed"], summary["settings"]["arch"]) == (2, 1, "dflash2")
    assert rows[1]["held out"][1] == summary["acceptance_length"]
    assert script.table(rows).splitlines()[0] == "| arm | cost | steps | held out | training rows | prompts |"


def test_an_arm_with_steps_takes_them_and_is_not_timed(script, tmp_path):
    study = tiny_study(script, tmp_path)
    study.step_ms = lambda settings: pytest.fail(f"timed {settings}")
    arms = dict([script.parse_arm(f"kl={json.dumps(SMALL | {'loss': 'kl', 'steps': 3})}")])
    with ThreadPoolExecutor(1) as pool:
        (row,) = script.conduct(study, arms, pool)

    summary = json.loads((tmp_path / "study/kl, seed 0/summary.json").read_text())
    assert (row["cost"], row["steps"], summary["steps"], summary["settings"]["loss"]) == ("-", 3, 3, "kl")
    with pytest.raises(SystemExit, match="an arm 'kl' with other settings"):
        script.conduct(study, {"kl": script.Arm(arms["kl"].settings, steps=4)}, pool)
    with pytest.raises(ArgumentTypeError, match="not both"):
        script.parse_arm('both={"steps": 3, "budget": 2}')


def test_only_settings_that_take_time_are_benchmarked(script):
    assert script.bench_flags({"recipe": "best", "lr": 1e-3, "copy_share": 0.5}) == ["--recipe=best"]
    assert script.bench_flags({"taps": [1, 2], "loss": "kl"}) == [
        "--recipe=none",
        '--set=loss="kl"',
        "--set=taps=[1, 2]",
    ]


def test_a_study_resumes_only_with_its_own_options(script, tmp_path):
    def claim(**changes):
        options = {"out": tmp_path / "study", "data": ["a.jsonl"], "max_new_tokens": 8, "jobs": 4}
        script.Study(Namespace(**options | changes)).claim_folder()

    claim()
    with pytest.raises(SystemExit, match="other options"):
        claim(max_new_tokens=9)
    claim(jobs=1)
