import json
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from blockdraft.commands.flags import JsonFlag, exit_at_once, print_result
from blockdraft.console import warn
from blockdraft.settings import Compute, TrainSettings

if TYPE_CHECKING:
    from blockdraft._engine import Benchmark

# For --help, which must not load the engine. A test compares them with those of src/tools/workloads.cpp.
WORKLOADS = (
    "qwen3.6-27b",
    "qwen3.6-27b-long",
    "qwen3.6-35b-a3b",
    "qwen3-8b",
    "qwen3-0.6b",
    "gemma-4-31b",
    "gpt-oss-120b",
)
_PROFILED_STEPS = 3
_CEILING_SECONDS = 1.5


class Command(TyperCommand):
    """--target is a switch here, so in `--target T` the model is the workload. `--target=T` means the same."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = (word.split("=", 1) if word.startswith("--target=") else [word] for word in args)
        return super().parse_args(ctx, [part for parts in words for part in parts])


def run(
    workload: Annotated[str, typer.Argument(help=f"One of {', '.join(WORKLOADS)}, or a model's folder or Hub id.")],
    compute: Compute,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 10,
    target: Annotated[bool, typer.Option(help="With --no-target, only the drafter's half is timed.")] = True,
    mixed_lengths: Annotated[bool, typer.Option(help="Pack chats of many lengths, in place of one row.")] = False,
    row_tokens: Annotated[int, typer.Option(min=0, max=2**24, help="Time rows longer than a micro-batch.")] = 0,
    trained_tokens: Annotated[int, typer.Option(min=2, help="The trained end of each of those rows.")] = 2048,
    take_turns: Annotated[bool, typer.Option(help="Run the target only once the last step is done.")] = False,
    profile: Annotated[bool, typer.Option(help="On a GPU, also time each kernel and the GPU's ceiling.")] = True,
    setting: Annotated[
        list[str] | None, typer.Option("--set", help="A setting of train, as accumulate=8. Repeats.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help="Time a recipe of train, or with none its defaults. --set wins over it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time training steps at a workload's or a model's shapes, with random weights."""
    from blockdraft.engine import engine
    from blockdraft.hub import model_folder

    shapes = str(model_folder(workload, weights=False)) if "/" in workload else workload
    settings = {"device": compute.device or ("cuda:0" if engine.gpu_count() else "cpu")}
    settings = asdict(compute) | settings | {"cache_dir": str(compute.cache)}
    for name, _, value in (entry.partition("=") for entry in setting or []):
        settings[name.replace("-", "_")] = _parsed(value)
    if recipe := settings.get("recipe", recipe):
        settings = _with_recipe(shapes, settings | {"recipe": recipe})
    benchmark = engine.Benchmark(shapes, settings, target, mixed_lengths, row_tokens, trained_tokens)
    for warning in benchmark.plan["warnings"]:
        warn(warning)
    result: dict[str, Any] = {"workload": workload} | benchmark.run(steps, take_turns, lambda: None, exit_at_once)
    devices = result["plan"]["devices"]
    if profile and len(devices) == 1 and devices[0]["device"] != "cpu":
        result |= _where_the_time_goes(benchmark)
        if not row_tokens:  # the engine counts a micro-batch's arithmetic, and not a long row's
            result |= _floor(benchmark, result)
    print_result(result, _describe(result), as_json)


def _with_recipe(workload: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The workload keeps its micro-batch and block unless the recipe has its own. Slots are weighted as in train."""
    from blockdraft.engine import engine
    from blockdraft.training.layering import from_recipe

    shape = engine.workload_shape(workload)
    checked = TrainSettings(recipe=str(settings["recipe"]), optimizer=str(settings.get("optimizer", "adamw")))
    values = from_recipe(checked.recipe, settings, shape)
    values.pop("keep_replies", None)
    return {"weighting": None, "gamma": None} | values | settings


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _where_the_time_goes(benchmark: "Benchmark") -> dict[str, Any]:
    """Kernels are timed with the workers taking turns, and their coverage of the wall time with them overlapping."""
    from blockdraft.profiling import profile_kernels

    profile = profile_kernels(partial(benchmark.run, _PROFILED_STEPS, True, on_stuck=exit_at_once), _PROFILED_STEPS)
    overlapped = profile_kernels(partial(benchmark.run, _PROFILED_STEPS, False, on_stuck=exit_at_once), _PROFILED_STEPS)
    return profile | {"coverage": overlapped["coverage"]}


def _floor(benchmark: "Benchmark", result: dict[str, Any]) -> dict[str, Any]:
    gemm_rate, mixing_rate = benchmark.ceilings(_CEILING_SECONDS)
    floor_ms = 1e3 * (result["product_flops"] / gemm_rate + result["mixing_flops"] / mixing_rate)
    return {"ceiling_tflops": gemm_rate / 1e12, "floor_ms": floor_ms}


def _describe(result: dict[str, Any]) -> str:
    from blockdraft.training.observer import describe_kernels

    plan = result["plan"]
    planned = max(device["peak_gib"] for device in plan["devices"])
    lines = [
        f"{result['workload']} in {plan['precision']} on {', '.join(device['card'] for device in plan['devices'])}",
        f"{result['step_ms']:,.1f} ms a step, {result['tokens_per_second']:,.0f} tokens/s",
        f"Peak memory {result['peak_gib']:.1f} GiB, planned {planned:.1f}",
        f"Kernels: {describe_kernels(result['kernels'])}",
    ]
    if "groups_ms" in result:
        lines += [f"{time:9.2f} ms  {group}" for group, time in result["groups_ms"].items()]
        lines.append(f"Kernels cover {result['coverage']:.1%} of the wall time")
    if "floor_ms" in result:
        floor, ceiling = result["floor_ms"], result["ceiling_tflops"]
        lines.append(f"Floor at {ceiling:.0f} TFLOP/s: {floor:,.1f} ms, {floor / result['step_ms']:.0%} of the step")
    return "\n".join(lines)
