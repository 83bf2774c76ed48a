"""The engine's plan, with the time and the disk that the whole job should take, and as text."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from blockdraft.data.estimate import DataEstimate, estimate_data
from blockdraft.data.prompts import held_out_prompts
from blockdraft.data.rows import counted
from blockdraft.data.sources import find_sources
from blockdraft.data.templates.clock import Clock
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.drafters import open_drafter
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.feature_server.launch import launch_line
from blockdraft.hub import find_model, model_folder
from blockdraft.training.job import Job
from blockdraft.training.long_rows import LongRows, long_rows_of

ASSUMED_REPLY_TOKENS = 512
# Rows take 5 bytes a token, in the cache and again in the run's folder. The journal holds replies as text.
ROW_BYTES_PER_TOKEN, JOURNAL_BYTES_PER_TOKEN = 10, 6
SOURCES_OF_RATES = {False: "the cards' data sheets", True: "the rates that `doctor` measured"}


def plan_job(job: Job, gpus: str | None, reply_tokens: int | None = None) -> dict[str, Any]:
    if reply_tokens is not None and not 1 <= reply_tokens <= job.replies.max_new_tokens:
        raise UserError(f"--reply-tokens must be from 1 to --max-new-tokens, which is {job.replies.max_new_tokens}.")
    reply_tokens = reply_tokens or min(ASSUMED_REPLY_TOKENS, job.replies.max_new_tokens)
    warnings: list[str] = []
    with ExitStack() as cleanup:
        if init := job.settings.init:
            job = job.starting_from(str(cleanup.enter_context(open_drafter(init, job.target, weights=False))))
        job = job.completed()
        data = _estimate_data(job, reply_tokens, warnings)
        _check_eval_data(job, warnings)
        long = long_rows_of(data.sizes, job.settings.batch_tokens)
        plan = engine.plan(
            job.for_engine(), gpus, max(data.longest_row, min(long.largest, job.data.max_length)), job.is_served
        )
    if plan["fits"] and plan["longest_row"] < data.longest_row:
        warnings.append(f"Rows have up to {data.longest_row:,} tokens, and only {plan['longest_row']:,} fit in memory.")
    plan["warnings"] += warnings

    exercise_tokens = _time_training(job, plan, gpus, data, long)
    plan["data"] = {"tokens": round(data.tokens), "replies": round(data.replies), "reply_tokens": reply_tokens}
    plan["data"]["exercise_tokens"] = exercise_tokens
    plan["data"]["counted"] = bool(data.records) and data.is_counted

    training, replies = plan["seconds"] and plan["seconds"] / 3600, _reply_hours(job, plan, gpus, data, reply_tokens)
    total = training and training + (replies or 0)
    plan["hours"] = {"replies": replies, "training": training, "total": total}
    plan["gpu_hours"] = total and total * sum(each["device"] != "cpu" for each in plan["devices"])
    data_bytes = data.copied_tokens * ROW_BYTES_PER_TOKEN + data.replies * reply_tokens * JOURNAL_BYTES_PER_TOKEN
    plan["disk_gib"] += data_bytes / 2**30
    if job.is_served:
        plan["feature_server"] = _feature_server(job, plan["settings"])
    return plan


def _feature_server(job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    model = find_model(job.target, weights=False)
    target = engine.target_info(model.folder)
    layer_ids = engine.served_layer_ids(model.folder, settings["taps"], job.features.server_final_state)
    longest = max(job.data.max_length, settings["batch_tokens"]) + job.replies.max_new_tokens
    return {
        "launch": launch_line(model.name, layer_ids, min(longest + 1, target["max_positions"])),
        "layer_ids": layer_ids,
        "bytes_per_token": 2 * len(layer_ids) * target["hidden"],
    }


def _time_training(job: Job, plan: dict[str, Any], gpus: str | None, data: DataEstimate, long: LongRows) -> int:
    """Sets the plan's "seconds" and "tokens_per_second". Returns the tokens of an epoch's copying exercises."""
    settings, limits, rates = plan["settings"], plan.pop("exercises"), plan.pop("long_rows")
    batch_seconds, share = plan["step_seconds"] / settings["accumulate"], settings["copy_share"]
    packed_tokens, length = data.tokens - long.row_tokens, limits["tokens"]
    exercises = min((packed_tokens + long.run_tokens) * share / (1 - share) / length, limits["most"])
    packed_batches = (packed_tokens + exercises * length) / settings["batch_tokens"]
    batches = packed_batches + long.micro_batches
    if not batches:
        plan["tokens_per_second"] = settings["batch_tokens"] / batch_seconds
        plan["seconds"] = (settings["steps"] or 0) * plan["step_seconds"] or None
        return 0

    epoch_seconds = packed_batches * batch_seconds + long.seconds(rates)
    epochs = settings["steps"] * settings["accumulate"] / batches if settings["steps"] else settings["epochs"]
    plan["tokens_per_second"] = (data.tokens + exercises * length) / epoch_seconds
    plan["seconds"] = epochs * epoch_seconds
    plan["step_seconds"] = epoch_seconds / batches * settings["accumulate"]
    if (written := round(exercises * min(epochs, 1))) and not job.is_served:
        writing = engine.plan_replies(model_folder(job.target, weights=False), plan, gpus, written, 1, length, length)
        plan["seconds"] += writing["seconds"] * writing["writers"]  # one device writes them all
    return int(exercises * length)


def _estimate_data(job: Job, reply_tokens: int, warnings: list[str]) -> DataEstimate:
    """Empty if no data is named, or if it is of no use."""
    if not job.data.data:
        return DataEstimate()
    sources, tokenizer = find_sources(job.data), Tokenizer(model_folder(job.target, weights=False), job.data)
    try:
        return estimate_data(sources, job.data, tokenizer, job.replies.share_to_regenerate(0), reply_tokens)
    except UserError as error:
        warnings.append(f"`train` would refuse the data: {error}")
        return DataEstimate()


def _check_eval_data(job: Job, warnings: list[str]) -> None:
    if not job.evaluation.eval_data:
        return
    try:
        held_out_prompts(model_folder(job.target, weights=False), job.eval_data, job.prompts_per_eval_source, Clock())
    except UserError as error:
        warnings.append(f"`train` would refuse --eval-data: {error}")


def _reply_hours(
    job: Job, plan: dict[str, Any], gpus: str | None, data: DataEstimate, reply_tokens: int
) -> float | None:
    """None if a server writes them, or if no device can."""
    if not (replies := round(data.replies)):
        return 0.0
    if job.reply_writers.servers:
        return None
    target, prompt_tokens = model_folder(job.target, weights=False), round(data.prompt_tokens / data.replies)
    estimate = engine.plan_replies(target, plan, gpus, replies, prompt_tokens, reply_tokens, job.replies.max_new_tokens)
    if not estimate["writers"]:
        plan["warnings"].append(
            "No device has room for the whole target and a reply of --max-new-tokens. Lower that, or use --server."
        )
        return None
    return float(estimate["seconds"]) / 3600


def describe_devices(plan: dict[str, Any]) -> str:
    lines = []
    for cut in plan["cut_targets"]:
        layers, workers = " + ".join(map(str, cut["layers"])), cut["workers"]
        lines.append(f"A target is cut over {cut['devices']} into {layers} layers, and has {workers} workers")
    for device in plan["devices"]:
        stages = f"{counted(device['stages'], 'stage')}, " if device["stages"] else ""
        lines.append(
            f"{device['device']} ({device['card']}): {stages}{device['targets']} target and {device['drafters']} "
            f"drafter workers, peak {device['peak_gib']:.1f} of {device['free_gib']:.1f} GiB"
        )
    return "\n".join(lines)


def describe_plan(plan: dict[str, Any]) -> str:
    target_precision = plan["settings"].get("target_precision")
    target = "" if target_precision in (None, plan["precision"]) else f" with the target in {target_precision}"
    lines = [
        describe_devices(plan),
        f"{plan['precision']}{target}, {plan['chunk_anchors']} blocks and {plan['head_rows']} rows of logits at a time",
    ]
    if not plan["fits"]:
        return "\n".join([*lines, _describe_shortfall(plan)])
    return "\n".join([*lines, *_describe_job(plan), *_describe_feature_server(plan)])


def _describe_shortfall(plan: dict[str, Any]) -> str:
    full = (device for device in plan["devices"] if not device["fits"])
    needs = ", ".join(f"{device['needed_gib']:.1f} GiB on {device['device']}" for device in full)
    remedy = f" It would fit with {', or with '.join(plan['remedies'])}." if plan["remedies"] else ""
    return f"The run does not fit: it needs {needs}, which includes what a GPU's driver takes.{remedy}"


def _describe_feature_server(plan: dict[str, Any]) -> Iterator[str]:
    if server := plan.get("feature_server"):
        speed = server["bytes_per_token"] * plan["tokens_per_second"] / 1e9
        yield "Those times are the drafter's alone, on the devices above, which the servers must leave free."
        yield f"To keep up, the feature servers must write {speed:.2g} GB/s."
        yield "Launch each with this line, and with the flags that the model needs, such as --tensor-parallel-size:"
        yield f"  {server['launch']}"


def _describe_job(plan: dict[str, Any]) -> Iterator[str]:
    data, hours, speed = plan["data"], plan["hours"], plan["tokens_per_second"]
    if data["tokens"]:
        basis = "counted" if data["counted"] else "estimated from its first records"
        yield f"Data, {basis}: {data['tokens']:,} tokens"
    if data["replies"]:
        yield f"{data['replies']:,} replies to write, assumed to have {data['reply_tokens']:,} tokens (--reply-tokens)"
    rates = " and ".join(sorted({SOURCES_OF_RATES[each["rates_measured"]] for each in plan["devices"]}))
    yield f"Estimated from the configs and {rates}, and not from a run:"
    if data["replies"]:
        yield f"  Replies: {_duration(hours['replies']) if hours['replies'] else 'not known, and not in the total'}"
    training = (
        _duration(hours["training"]) if hours["training"] else f"{_duration(1e9 / speed / 3600)} for a billion tokens"
    )
    yield f"  Training: {training}, at {plan['step_seconds']:.3g} s a step and {speed:,.0f} tokens/s"
    if hours["total"]:
        yield f"  In all: {_duration(hours['total'])}" + (
            f", or {plan['gpu_hours']:,.2f} GPU-hours" if plan["gpu_hours"] else ""
        )
    yield f"  Disk: up to {plan['disk_gib']:,.1f} GiB, besides the target"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{hours * 60:.1f} minutes" if hours >= 1 / 60 else f"{hours * 3600:.0f} s"
