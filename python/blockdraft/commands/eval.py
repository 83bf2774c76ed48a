from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from blockdraft.commands.flags import DrafterFlag, JsonFlag, TargetFlag, print_result
from blockdraft.console import warn
from blockdraft.settings import Compute, DataSettings, SamplingSettings, require_at_least

USELESS_ACCEPTANCE_LENGTH = 1.2
WORRYING_LOOP_SHARE = 0.1

Result = dict[str, Any]


def _name(budget: int) -> str:
    return f"tree {budget}" if budget else "chain"


def _figure(group: Result) -> str:
    if group["acceptance_length"] is None:
        return "-"
    interval = " ({:.2f}-{:.2f})".format(*group["interval"]) if group["interval"] else ""
    return f"{group['acceptance_length']:.2f}{interval}"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _sections(result: Result) -> Iterator[str]:
    methods = result["methods"]
    names = [_name(method["tree_budget"]) for method in methods]
    yield (
        f"Acceptance length {_figure(result)} with the {_name(result['tree_budget'])}, "
        f"on {result['prompts']:,} prompts ({result['cut_off']:,} replies cut off). "
        f"N-gram lookup gets {result['lookup_acceptance_length']:.2f}."
    )
    rows = [["", *names], ["tokens / rounds (95%)", *map(_figure, methods)]]
    rows.append(["mean of replies", *(f"{method['mean_of_replies']:.2f}" for method in methods)])
    for key, label in (("by_source", "{source}"), ("by_context", "context {from}-{to}")):
        columns = [{label.format_map(group): _figure(group) for group in method[key]} for method in methods]
        rows += [[name, *(column.get(name, "-") for column in columns)] for name in max(columns, key=len)]
    yield _table(rows)

    rows = [["accepted at draft", *map(str, range(1, len(methods[0]["by_position"]) + 1))]]
    rows += [
        [name, *(f"{share:.0%}" for share in each["by_position"])] for name, each in zip(names, methods, strict=True)
    ]
    yield _table(rows)

    if speed := result.get("speed"):
        rows = [[f"{speed['device']}, prompts: {speed['prompts']}", "tokens/s", "ms a round", "speed-up"]]
        for name, timing in zip(["plain", *names], [speed["plain"], *speed["methods"]], strict=True):
            rows.append(
                [
                    name,
                    f"{timing['tokens_per_second']:,.1f}",
                    f"{timing['round_ms']:.2f}",
                    f"{timing.get('speed_up', 1):.2f}",
                ]
            )
        best = _name(speed["best_tree_budget"]) if speed["speed_up"] > 1 else "plain decoding"
        yield f"{_table(rows)}\nFastest: {best}."


def _warn_of_misleading_figures(result: Result) -> None:
    if result["methods"][0]["acceptance_length"] < USELESS_ACCEPTANCE_LENGTH:
        warn(
            "The target accepts almost none of the drafts. `blockdraft check` finds misread settings, and "
            "`blockdraft train --init` adapts a drafter to this target and data."
        )
    if result["looping"] > WORRYING_LOOP_SHARE * result["prompts"]:
        warn(f"{result['looping']:,} of {result['prompts']:,} replies end in a loop, which inflates acceptance length.")
    if result["beyond_trained_length"]:
        warn(
            f"{result['beyond_trained_length']:,} of {result['prompts']:,} replies end past "
            f"{result['trained_length']:,} tokens, the longest row that the drafter was trained on, and acceptance may "
            "fall there. `blockdraft train --recipe long --init` carries a drafter to longer contexts."
        )


def run(
    target: TargetFlag,
    drafter: DrafterFlag,
    data: DataSettings,
    sampling: SamplingSettings,
    compute: Compute,
    tree_budget: Annotated[
        list[int] | None, typer.Option(help="Measure a tree of this many drafts. Repeats. Default: 15 to 255.")
    ] = None,
    speed: Annotated[bool, typer.Option("--speed", help="Also decode for real, and time every method.")] = False,
    speed_prompts: Annotated[int, typer.Option(help="How many of the prompts --speed decodes.")] = 8,
    as_json: JsonFlag = False,
) -> None:
    """Measure a drafter's acceptance length on the target's own replies to the data's prompts."""
    from blockdraft.decoding import evaluate

    require_at_least(1, speed_prompts=speed_prompts)
    result = evaluate(
        target,
        drafter,
        tree_budgets=tree_budget or (),
        timed_prompts=speed_prompts if speed else 0,
        **asdict(data) | asdict(sampling) | asdict(compute),
    )
    print_result(result, "\n\n".join(_sections(result)), as_json)
    _warn_of_misleading_figures(result)
