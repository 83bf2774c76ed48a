"""Compares ways to train a drafter at equal GPU time, and the paper's recipe with SpecForge's model at equal steps.

    python bench/study.py --data gsm8k/train.jsonl --eval-data gsm8k/test.jsonl --out runs/study

A run's GPU time is its steps times the time of one, which is taken while nothing else runs. So the runs themselves
may share the card. Run it again and it resumes. It prints a table, and draws OUT/curves.png.
"""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import blockdraft
from blockdraft.data.settings import DataSettings, ReplySettings
from blockdraft.data.training import training_rows
from blockdraft.hub import model_folder
from blockdraft.settings import Compute

Json = dict[str, Any]

PAPER = {"loss": "ce", "weighting": "decay", "optimizer": "adamw", "lr": 6e-4, "batch_tokens": 4096, "anchors": 512}
ARMS: dict[str, Json] = {
    "paper": {},
    "dpace": {"weighting": "dpace"},
    "muon": {"optimizer": "muon"},
    "dpace, muon": {"weighting": "dpace", "optimizer": "muon"},
    "kl": {"loss": "kl"},
    "lk": {"loss": "lk"},
    "0.1 ce + 0.9 tv": {"loss": "ce:0.1,tv:0.9"},
    "256 anchors": {"anchors": 256},
    "1024 anchors": {"anchors": 1024},
    "dflash2": {"arch": "dflash2"},
    "dspark": {"arch": "dspark"},
}
AT_THE_PAPERS_STEPS: dict[str, Json] = {"paper, seed 1": {"seed": 1}, "paper, fp8": {"precision": "fp8"}}
REFERENCE = "SpecForge"
SHARES_OF_ITS_TIME = {"defaults, a third of SpecForge's time": 1 / 3, "defaults, SpecForge's time": 1}
AT_THE_LONGEST_RUNS_STEPS: dict[str, Json] = {"defaults, fp8": {"precision": "fp8"}}
TREE_BUDGET = 63
UNTIMED_STEPS, TIMED_STEPS = 8, 48


class _Timed(Exception):
    """Ends a run that was started only to time its steps."""


@dataclass(frozen=True)
class Run:
    name: str
    settings: Json
    steps: int
    step_seconds: float


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.compute = Compute(cache_dir=options.out / "cache")
        self.data = str(options.out / "rows")
        self.shared = {"data": self.data, "max_new_tokens": options.max_new_tokens, "cache_dir": self.compute.cache}

    def claim_folder(self) -> None:
        """Results are kept by name, so they answer only for the options that made them."""
        path = self.options.out / "options.json"
        options = {name: value for name, value in vars(self.options).items() if name not in ("out", "jobs")}
        if path.exists() and json.loads(path.read_text()) != options:
            sys.exit(f"{self.options.out} holds a study with other options: see {path}, or name a new --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, options)

    def write_rows(self) -> None:
        """Once, so that a run in FP8 learns from the same replies as the others."""
        flags = [f"--data={source}" for source in self.options.data]
        flags += [f"--target={self.options.target}", f"--out={self.data}", f"--cache-dir={self.compute.cache}"]
        flags += [f"--max-new-tokens={self.options.max_new_tokens}"]
        subprocess.run([sys.executable, "-m", "blockdraft", "regenerate", *flags], check=True, stdout=sys.stderr)

    def plan(self, name: str, settings: Json, seconds: float) -> Run:
        """Needs the card to itself."""
        path = self.options.out / f"{name}.step_seconds"
        if not path.exists():
            _write(path, self._time_a_step(settings))
        step_seconds = json.loads(path.read_text())
        return Run(name, settings, max(1, int(seconds / step_seconds)), step_seconds)

    def plan_like(self, run: Run, variations: dict[str, Json]) -> list[Run]:
        """Runs with as many steps as `run`, however long they take."""
        planned = (self.plan(name, run.settings | changes, 0) for name, changes in variations.items())
        return [replace(each, steps=run.steps) for each in planned]

    def train(self, run: Run) -> Json:
        out = self.options.out / run.name
        if not self._result(run.name).exists():
            watched = {"eval_data": self.options.eval_data, "eval_prompts": 32, "save_every": 0, "steps": run.steps}
            summary = blockdraft.train(self.options.target, out, **self.shared | watched | run.settings)
            lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            curve = [
                (each["step"] * run.step_seconds, each["acceptance_length"]) for each in lines if "loss" not in each
            ]
            result = {"steps": run.steps, "seconds": run.steps * run.step_seconds, "curve": curve}
            _write(self._result(run.name), result | self.evaluate(summary["drafter"]))
        return json.loads(self._result(run.name).read_text())

    def train_reference(self, steps: int, others: list[Future[Json]]) -> Json:
        """Its steps are timed once `others` have left the card."""
        if not self._result(REFERENCE).exists():
            from specforge_training import SpecForgeRun

            like = self._afresh("shapes")
            counts = blockdraft.train(self.options.target, like, steps=1, held_out=0, **self.shared | PAPER)["data"]
            rows_per_step = round(counts["rows"] / counts["micro_batches"])
            run = SpecForgeRun(model_folder(self.options.target), like / "drafter", self.rows(), rows_per_step, PAPER)
            drafter = run.train(steps, self.options.out / REFERENCE)
            result = {"steps": steps} | self.evaluate(drafter)
            for other in others:
                other.exception()
            _write(self._result(REFERENCE), result | {"seconds": steps * run.time_a_step(UNTIMED_STEPS, TIMED_STEPS)})
        return json.loads(self._result(REFERENCE).read_text())

    def rows(self) -> list[Any]:
        data, replies = DataSettings(data=(self.data,)), ReplySettings()
        return training_rows(model_folder(self.options.target), data, replies, self.compute, lambda *_: None).chunks

    def evaluate(self, drafter: str | Path) -> Json:
        """Always against the target in its default precision."""
        prompts = {"data": self.options.eval_data, "max_rows": self.options.eval_prompts, "tree_budgets": [TREE_BUDGET]}
        chain, tree = blockdraft.evaluate(self.options.target, drafter, **self.shared | prompts)["methods"]
        return {"chain": chain["acceptance_length"], "tree": tree["acceptance_length"]}

    def _time_a_step(self, settings: Json) -> float:
        elapsed: list[float] = []

        def note(line: Json) -> None:
            elapsed.extend([line["seconds"]] if "loss" in line else [])
            if len(elapsed) > UNTIMED_STEPS + TIMED_STEPS:
                raise _Timed

        endless = self.shared | settings | {"steps": 10**6, "held_out": 0}
        with suppress(_Timed):
            blockdraft.train(self.options.target, self._afresh("pilot"), on_metrics=note, **endless)
        return (elapsed[-1] - elapsed[UNTIMED_STEPS]) / TIMED_STEPS

    def _afresh(self, name: str) -> Path:
        shutil.rmtree(self.options.out / name, ignore_errors=True)
        return self.options.out / name

    def _result(self, name: str) -> Path:
        return self.options.out / f"{name}.json"


def _write(path: Path, value: Any) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def winners(results: dict[str, Json]) -> list[str]:
    """For each setting but the variant, the best change that gains over twice the noise between seeds by itself."""
    chain = {name: result["chain"] for name, result in results.items()}
    bar = chain["paper"] + 2 * abs(chain["paper"] - chain["paper, seed 1"])
    ahead = sorted((name for name in ARMS if len(ARMS[name]) == 1 and chain[name] > bar), key=chain.get)
    best = {setting: name for name in ahead for setting in ARMS[name] if setting != "arch"}
    return [name for name in ARMS if name in best.values()]


def conduct(study: Study, pool: Executor) -> dict[str, Json]:
    study.claim_folder()
    study.write_rows()
    runs = [study.plan(name, PAPER | changes, study.options.seconds) for name, changes in ARMS.items()]
    paper = runs[0]
    runs += study.plan_like(paper, AT_THE_PAPERS_STEPS)
    pending = {run.name: pool.submit(study.train, run) for run in runs}
    reference = study.train_reference(paper.steps, list(pending.values()))
    won = winners({name: future.result() for name, future in pending.items()})  # which also frees the card
    runs = [study.plan(name, {}, share * reference["seconds"]) for name, share in SHARES_OF_ITS_TIME.items()]
    runs += study.plan_like(runs[-1], AT_THE_LONGEST_RUNS_STEPS)
    if len(won) > 1:
        together = PAPER | {setting: value for name in won for setting, value in ARMS[name].items()}
        runs.append(study.plan(", ".join(won), together, study.options.seconds))
    pending |= {run.name: pool.submit(study.train, run) for run in runs}
    return {REFERENCE: reference} | {name: future.result() for name, future in pending.items()}


def draw(results: dict[str, Json], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate([*ARMS, "paper, seed 1"]):
        axes.plot(*zip(*results[name]["curve"], strict=True), "-" if index < 10 else "--", marker=".", label=name)
    axes.set(xlabel="GPU seconds", ylabel="held-out acceptance length, chain")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", action="append", required=True, help="prompts to train on; repeats")
    parser.add_argument("--eval-data", action="append", required=True, help="held-out prompts; repeats")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each run")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--eval-prompts", type=int, default=256, help="of each file")
    parser.add_argument("--jobs", type=int, default=4, help="runs that share the card")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # A CUDA error ruins its process, so each run has its own.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        results = conduct(Study(options), pool)
    print(f"| Run | Steps | Seconds | Chain | Tree of {TREE_BUDGET} |\n|---|---|---|---|---|")
    for name, each in results.items():
        print(f"| {name} | {each['steps']:,} | {each['seconds']:.1f} | {each['chain']:.3f} | {each['tree']:.3f} |")
    draw(results, options.out / "curves.png")


if __name__ == "__main__":
    main()
