"""Compares ways to train a drafter at equal GPU time, and the paper's recipe with SpecForge's model at equal steps.

    python bench/study.py --data gsm8k/train.jsonl --eval-data gsm8k/test.jsonl --out runs/study --seconds 10

Run it again and it resumes. It prints a table, and draws OUT/curves.png.
"""

import argparse
import json
import shutil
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
    "paper, seed 1": {"seed": 1},
    "kl": {"loss": "kl"},
    "lk": {"loss": "lk"},
    "0.1 ce + 0.9 tv": {"loss": "ce:0.1,tv:0.9"},
    "dpace": {"weighting": "dpace"},
    "muon": {"optimizer": "muon"},
    "256 anchors": {"anchors": 256},
    "1024 anchors": {"anchors": 1024},
    "kl, dpace, muon": {"loss": "kl", "weighting": "dpace", "optimizer": "muon"},
    "dflash2": {"arch": "dflash2"},
    "dspark": {"arch": "dspark"},
}
REFERENCE = "SpecForge"
THIRD = "defaults, a third of SpecForge's time"
EQUAL = "defaults, SpecForge's time"
TREE_BUDGET = 63
PILOT_STEPS = 24


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.compute = Compute(cache_dir=options.out / "cache")
        self.shared = {"data": options.data, "max_new_tokens": options.max_new_tokens, "save_every": 0}
        self.shared |= {"eval_data": options.eval_data, "eval_prompts": 32, "cache_dir": self.compute.cache}

    def result(self, name: str) -> Json:
        path = self.options.out / name / "result.json"
        if not path.exists():
            result = self._reference(path.parent) if name == REFERENCE else self._arm(name, path.parent)
            path.write_text(json.dumps(result | self._evaluate(path.parent / "drafter")))
        return json.loads(path.read_text())

    def _arm(self, name: str, out: Path) -> Json:
        if name in ARMS:
            settings, seconds = self.shared | PAPER | ARMS[name], self.options.seconds
        else:
            settings, seconds = self.shared, self.result(REFERENCE)["seconds"] / (3 if name == THIRD else 1)
        shutil.rmtree(out, ignore_errors=True)  # its number of steps came from another pilot
        steps = max(1, int(seconds / self._step_seconds(settings, out)))
        lines: list[Json] = []
        summary = blockdraft.train(self.options.target, out, steps=steps, on_metrics=lines.append, **settings)
        shutil.rmtree(out / "checkpoints")
        elapsed = {0: 0.0} | {line["step"]: line["seconds"] for line in lines if "loss" in line}
        curve = [(elapsed[line["step"]], line["acceptance_length"]) for line in lines if "loss" not in line]
        return {"steps": steps, "seconds": summary["seconds"], "curve": curve, "rows": summary["data"]}

    def _step_seconds(self, settings: Json, out: Path) -> float:
        lines: list[Json] = []
        pilot = settings | {"steps": PILOT_STEPS, "eval_data": (), "held_out": 0}
        blockdraft.train(self.options.target, out, on_metrics=lines.append, **pilot)
        shutil.rmtree(out)
        elapsed = [line["seconds"] for line in lines if "loss" in line]
        return (elapsed[-5] - elapsed[3]) / (PILOT_STEPS - 8)  # the target runs ahead at first, and idles at the end

    def _reference(self, out: Path) -> Json:
        from specforge_training import train_with_specforge

        paper, target = self.result("paper"), model_folder(self.options.target)
        replies = ReplySettings(max_new_tokens=self.options.max_new_tokens)
        data = DataSettings(data=tuple(self.options.data))
        chunks = training_rows(target, data, replies, self.compute, lambda *_: None).chunks
        rows_per_step = round(paper["rows"]["rows"] / paper["rows"]["micro_batches"])
        like = self.options.out / "paper" / "drafter"
        seconds = train_with_specforge(target, like, chunks, out / "drafter", paper["steps"], rows_per_step, PAPER)
        return {"steps": paper["steps"], "seconds": seconds, "curve": []}

    def _evaluate(self, drafter: Path) -> Json:
        chain, tree = blockdraft.evaluate(
            self.options.target,
            drafter,
            data=self.options.eval_data,
            max_rows=self.options.eval_prompts,
            tree_budgets=[TREE_BUDGET],
            max_new_tokens=self.options.max_new_tokens,
            cache_dir=self.compute.cache,
        )["methods"]
        return {"chain": chain["acceptance_length"], "tree": tree["acceptance_length"]}


def draw(results: dict[str, Json], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(name for name in results if name in ARMS):
        axes.plot(*zip(*results[name]["curve"], strict=True), "-" if index < 10 else "--", marker=".", label=name)
    axes.set(xlabel="GPU seconds", ylabel="held-out acceptance length, chain")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", action="append", required=True, help="prompts to train on; repeats")
    parser.add_argument("--eval-data", action="append", required=True, help="held-out prompts; repeats")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each run")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--eval-prompts", type=int, default=256, help="of each file")
    parser.add_argument("--only", action="append", help="the name of a run; repeats")
    options = parser.parse_args()

    study, results = Study(options), {}
    print(f"| Run | Steps | Seconds | Chain | Tree of {TREE_BUDGET} |\n|---|---|---|---|---|")
    for name in options.only or [*ARMS, REFERENCE, THIRD, EQUAL]:
        results[name] = each = study.result(name)
        figures = f"{each['steps']:,} | {each['seconds']:.1f} | {each['chain']:.3f} | {each['tree']:.3f}"
        print(f"| {name} | {figures} |", flush=True)
    draw(results, options.out / "curves.png")


if __name__ == "__main__":
    main()
