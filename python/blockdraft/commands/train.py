import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from blockdraft.commands.config_file import ConfigFlag
from blockdraft.commands.flags import JsonFlag, TargetFlag, exit_at_once, given_flags, print_result
from blockdraft.settings import Compute, DataSettings, EvalData, FeatureServers, ReplySettings, Tracking, TrainSettings

# What most runs need.
LEADING_FLAGS = (
    "target",
    "data",
    "out",
    "eval_data",
    "recipe",
    "arch",
    "init",
    "epochs",
    "lr",
    "batch_tokens",
    "device",
    "precision",
    "config",
)


def run(
    context: typer.Context,
    target: TargetFlag,
    out: Annotated[Path, typer.Option(help="The run's folder. If it holds this run already, the run resumes.")],
    data: DataSettings,
    replies: ReplySettings,
    settings: TrainSettings,
    evaluation: EvalData,
    compute: Compute,
    tracking: Tracking,
    features: FeatureServers,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Prepare the data, write missing replies, train a drafter, evaluate it and export it."""
    from blockdraft.training.job import Job
    from blockdraft.training.running import Interrupted, run_job

    job = Job(target, data, replies, settings, evaluation, compute, tracking, features, given_flags(context))
    try:
        summary = run_job(job, out, on_stuck=exit_at_once)
    except Interrupted as interruption:
        if interruption.summary["rank"] == 0:
            print_result(interruption.summary, str(interruption), as_json)
        raise typer.Exit(128 + (interruption.signal or signal.SIGTERM)) from None
    if summary["rank"] == 0:
        print_result(summary, _describe(summary), as_json)


def _describe(summary: dict[str, Any]) -> str:
    lines = [
        f"{worker['role']} on {worker['device']}: {worker['micro_batches']:,} micro-batches, "
        f"busy {worker['busy_seconds']:,.1f} s, waiting {worker['waiting_seconds']:,.1f} s"
        for worker in summary["workers"]
    ]
    lines.append(f"The bottleneck was the {summary['bottleneck']}.")
    lines.append(
        "Time: {data:,.0f} s for data and replies, {start:,.0f} s to load, answer held-out prompts and tune, "
        "{training:,.0f} s to train, evaluate and save.".format(**summary["stage_seconds"])
    )
    if summary["resumed_from"] == summary["steps"]:
        lines = ["The run had finished already."]
    if summary.get("held_out"):
        lines.append(
            f"Held-out acceptance length: {summary['acceptance_length']:.2f} "
            f"(before training {summary['initial_acceptance_length'] or 1:.2f}, "
            f"n-gram lookup {summary['lookup_acceptance_length']:.2f}; {summary['looping_share']:.0%} of replies loop)"
        )
    elif summary["acceptance_length"]:
        lines.append(f"Acceptance length on training rows: {summary['acceptance_length']:.2f}")
    best, last = summary.get("best"), summary["acceptance_length"] or 0
    if best and round(best["acceptance_length"], 2) > round(last, 2):
        lines.append(f"An earlier step had {best['acceptance_length']:.2f}, and its drafter is {best['drafter']}.")
    return "\n".join([*lines, f"Drafter: {summary['drafter']}"])
