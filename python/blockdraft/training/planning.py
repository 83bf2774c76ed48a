"""The engine's plan, with the time that the whole run should take, and as text."""

from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from blockdraft.data.chunks import map_chunks, token_count
from blockdraft.data.selection import select_sources
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.drafters import open_drafter
from blockdraft.engine import engine
from blockdraft.hub import model_folder
from blockdraft.training.job import Job


def plan_job(job: Job, gpus: str | None) -> dict[str, Any]:
    with ExitStack() as cleanup:
        if init := job.settings.init:
            job = job.starting_from(str(cleanup.enter_context(open_drafter(init, job.target, weights=False))))
        plan = engine.plan(job.completed().for_engine(), gpus)
    settings = plan["settings"]
    step_tokens = settings["batch_tokens"] * settings["accumulate"]
    plan["tokens_per_second"] = step_tokens / plan["step_seconds"]
    tokens = settings["steps"] * step_tokens if settings["steps"] else _token_count(job) * settings["epochs"]
    plan["seconds"] = tokens / plan["tokens_per_second"] or None
    return plan


def _token_count(job: Job) -> int:
    """0 unless all the data is token rows, since anything else has no length before it is prepared."""
    if not job.data.data:
        return 0
    tokenizer = Tokenizer(model_folder(job.target, weights=False), job.data)
    sources = select_sources(job.data, tokenizer, job.compute.seed, in_place=True)
    mapped = [map_chunks(source.files, job.data.max_rows) for source in sources]
    if not all(mapped):
        return 0
    return sum(token_count(source.chosen_chunks(chunks or [])) for source, chunks in zip(sources, mapped, strict=True))


def describe_devices(plan: dict[str, Any]) -> str:
    return "\n".join(
        f"{device['device']} ({device['card']}): {device['targets']} target and {device['drafters']} drafter workers, "
        f"peak {device['peak_gib']:.1f} of {device['free_gib']:.1f} GiB"
        for device in plan["devices"]
    )


def describe_plan(plan: dict[str, Any]) -> str:
    target_precision = plan["settings"].get("target_precision")
    target = "" if target_precision in (None, plan["precision"]) else f" with the target in {target_precision}"
    lines = [
        describe_devices(plan),
        f"{plan['precision']}{target}, {plan['chunk_anchors']} blocks and {plan['head_rows']} rows of logits at a time",
    ]
    if not plan["fits"]:
        remedy = f"It would with {', or with '.join(plan['remedies'])}" if plan["remedies"] else "It needs more memory"
        return "\n".join([*lines, f"The run does not fit. {remedy}."])
    speed = plan["tokens_per_second"]
    total = (
        f"{timedelta(seconds=round(plan['seconds']))} in all"
        if plan["seconds"]
        else f"{1e9 / speed / 3600:,.1f} hours for a billion tokens"
    )
    return "\n".join([*lines, f"Estimate: {plan['step_seconds']:.3g} s a step, {speed:,.0f} tokens/s, {total}"])
