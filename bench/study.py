"""Compares ways to train a drafter at equal cost, with the cost counted beside Qwen3.6-27B.

    python bench/study.py --data gsm8k/train.jsonl --eval-data gsm8k/test.jsonl --out runs/study

Beside a small target, the optimizer and the drafter take most of a step, so equal seconds there would pick the wrong
winners. An arm is therefore charged what its step takes in `blockdraft bench qwen3.6-27b`, and gets as many steps as
its budget buys, unless it names its own `steps`. Only steps count, so the runs may share the GPU. Run it again and it
resumes. It prints a table.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import blockdraft

Json = dict[str, Any]

BUDGET_STEPS = 1500  # with the settings of the arm "release 0.1"
STEP_TOKENS = 4096
WRITING_COST = 2  # of a copying exercise's token, in tokens of such a step
COSTED_WORKLOAD = ("qwen3.6-27b", "--precision=fp8", "--set=accumulate=8", "--steps=3", "--no-profile")
# They leave the time of a step alone.
FREE_SETTINGS = frozenset(
    {
        "copy_share",
        "regenerate_share",
        "reply_column",
        "lr",
        "adamw_lr_share",
        "warmup",
        "weight_decay",
        "schedule",
        "weighting",
    }
)


@dataclass(frozen=True)
class Arm:
    settings: Json = field(default_factory=dict)
    budget: float = 1  # a multiple of the whole
    steps: int | None = None  # in place of a budget, to compare at equal steps. Such an arm's cost is not measured


ARMS = {
    "paper": Arm({"recipe": "paper", "batch_tokens": 4096, "accumulate": 1}),
    "release 0.1": Arm({"recipe": "paper", "batch_tokens": 4096, "accumulate": 1, "weighting": "dpace"}),
    "defaults": Arm(),
    "best": Arm({"recipe": "best"}),
    "best, 40% of the budget": Arm({"recipe": "best"}, budget=0.4),
    "best, without exercises": Arm({"recipe": "best", "copy_share": 0}),
    "best, a quarter regenerated": Arm({"recipe": "best", "regenerate_share": 0.25, "reply_column": "answer"}),
}


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.shared = {"max_new_tokens": options.max_new_tokens, "cache_dir": options.out / "cache"}

    def claim_folder(self) -> None:
        """Results are kept by name, so they answer only for the options that made them."""
        free = ("out", "jobs", "arm", "seeds")
        options = {name: value for name, value in vars(self.options).items() if name not in free}
        self._claim("options.json", options, "a study with other options")

    def claim_arm(self, name: str, settings: Json, steps: int) -> None:
        self._claim(f"{name}, settings.json", settings | {"steps": steps}, f"an arm '{name}' with other settings")

    def _claim(self, file: str, values: Json, conflict: str) -> None:
        path = self.options.out / file
        if path.exists() and json.loads(path.read_text()) != values:
            sys.exit(f"{self.options.out} holds {conflict}: see {path}, or name a new --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, values)

    def write_replies(self) -> None:
        """Once, so that every arm learns from the same ones."""
        flags = [f"--data={source}" for source in self.options.data]
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in self.shared.items()]
        _command("regenerate", f"--target={self.options.target}", f"--out={self.options.out / 'rows'}", *flags)

    def data_for(self, settings: Json) -> Any:
        return self.options.data if "regenerate_share" in settings else self.options.out / "rows"

    def reply_tokens(self) -> int:
        """The mean length of the target's replies."""
        sources = json.loads((self.options.out / "rows" / "blockdraft.json").read_text())["sources"]
        return round(sum(each["trained_tokens"] for each in sources) / sum(each["written"] for each in sources))

    def step_ms(self, settings: Json) -> float:
        """Of the 27B. Measuring it needs the GPU to itself."""
        path = self.options.out / "step_ms.json"
        known: dict[str, float] = json.loads(path.read_text()) if path.exists() else {}
        flags = bench_flags(settings)
        if (key := " ".join(flags)) not in known:
            known[key] = _command("bench", *COSTED_WORKLOAD, *flags)["step_ms"]
            _write(path, known)
        return known[key]

    def cost(self, arm: Arm) -> float:
        """The time of the arm's step, as a multiple of the baseline's."""
        baseline_ms: float = self.options.baseline_ms or self.step_ms(ARMS["release 0.1"].settings)
        return self.step_ms(arm.settings) / baseline_ms

    def steps(self, arm: Arm, cost: float) -> int:
        """What the arm's budget buys at `cost` a step, once the target has written an epoch's copying exercises."""
        job = self.shared | {"data": self.data_for(arm.settings)} | arm.settings
        exercise_tokens = blockdraft.plan(self.options.target, reply_tokens=self.reply_tokens(), **job)["data"][
            "exercise_tokens"
        ]
        return int((arm.budget * BUDGET_STEPS - WRITING_COST * exercise_tokens / STEP_TOKENS) / cost)

    def run(self, name: str, settings: Json, steps: int, seed: int) -> Json:
        out = self.options.out / f"{name}, seed {seed}"
        path = out.with_name(f"{out.name}.json")
        if not path.exists():
            evaluation = {"eval_data": self.options.eval_data, "eval_prompts": self.options.eval_prompts}
            own = {"data": self.data_for(settings), "steps": steps, "seed": seed, "eval_every": 0, "save_every": 0}
            summary = blockdraft.train(self.options.target, out, **self.shared | evaluation | own | settings)
            result = {"held out": summary["acceptance_length"], "training rows": summary["training_acceptance_length"]}
            _write(path, result | self._on_other_prompts(summary["drafter"]))
        return dict(json.loads(path.read_text()))

    def _on_other_prompts(self, drafter: str) -> Json:
        """Replies that loop are left out, since they flatter any drafter that can copy."""
        figures = {}
        for source in self.options.other_data:
            prompts = {"data": source, "max_rows": self.options.eval_prompts, "tree_budgets": [0]}
            result = blockdraft.evaluate(self.options.target, drafter, **self.shared | prompts)
            figures[Path(source).stem] = result["acceptance_length_without_loops"]
        return figures


def bench_flags(settings: Json) -> list[str]:
    """Arms whose steps cost the same get the same flags. The workload has its own micro-batches."""
    costly = {name: value for name, value in settings.items() if name not in FREE_SETTINGS | {"accumulate"}}
    if settings.get("regenerate_share", 1) < 1:
        costly.setdefault("labels", "target")  # as `train` does
    recipe = costly.pop("recipe", "none")
    return [f"--recipe={recipe}", *(f"--set={name}={json.dumps(value)}" for name, value in sorted(costly.items()))]


def conduct(study: Study, arms: dict[str, Arm], pool: Executor) -> list[Json]:
    """A row for each arm, with each figure's values over the seeds."""
    study.claim_folder()
    study.write_replies()
    costs = {name: study.cost(arm) for name, arm in arms.items() if arm.steps is None}
    steps = {name: study.steps(arm, costs[name]) if arm.steps is None else arm.steps for name, arm in arms.items()}
    for name, arm in arms.items():
        study.claim_arm(name, arm.settings, steps[name])
    pending = {
        name: [pool.submit(study.run, name, arm.settings, steps[name], seed) for seed in range(study.options.seeds)]
        for name, arm in arms.items()
    }
    rows = []
    for name, futures in pending.items():
        results = [future.result() for future in futures]
        figures = {key: [result[key] for result in results] for key in results[0]}
        cost = f"{costs[name]:.2f}" if name in costs else "-"
        rows.append({"arm": name, "cost": cost, "steps": steps[name]} | figures)
    return rows


def table(rows: list[Json]) -> str:
    def cell(value: object) -> str:
        if not isinstance(value, list):
            return str(value)
        if None in value:
            return "-"
        each = f" ({', '.join(f'{one:.2f}' for one in value)})" if len(value) > 1 else ""
        return f"{statistics.mean(value):.2f}{each}"

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_arm(text: str) -> tuple[str, Arm]:
    """One of ARMS by name, or a new one, as NAME={"recipe": "best", "lr": 1e-3, "budget": 3}, or with "steps"."""
    name, _, values = text.partition("=")
    if not values:
        if name not in ARMS:
            raise argparse.ArgumentTypeError(f"choose from {list(ARMS)}, or give NAME=JSON")
        return name, ARMS[name]
    settings = json.loads(values)
    if "budget" in settings and "steps" in settings:
        raise argparse.ArgumentTypeError(f"give {name} a budget or steps, not both")
    budget, steps = settings.pop("budget", 1), settings.pop("steps", None)
    return name, Arm(settings, budget, steps)


def _command(*words: str) -> Json:
    command = [sys.executable, "-m", "blockdraft", *words, "--json"]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _write(path: Path, value: Any) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", action="append", required=True, help="prompts to train on; repeats")
    parser.add_argument("--eval-data", action="append", required=True, help="held-out prompts; repeats")
    parser.add_argument("--other-data", action="append", default=[], help="prompts of another kind; repeats")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arm", action="append", type=parse_arm, help=f"{parse_arm.__doc__} Repeats; default: all")
    parser.add_argument("--baseline-ms", type=float, help="the step of the arm 'release 0.1'; default: measured")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--eval-prompts", type=int, default=256)
    parser.add_argument("--jobs", type=int, default=8, help="runs that share the GPU")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # A CUDA error ruins its process, so each run has its own.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        print(table(conduct(Study(options), dict(options.arm or ARMS), pool)))


if __name__ == "__main__":
    main()
