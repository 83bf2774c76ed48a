from dataclasses import asdict
from typing import Annotated

import typer

from blockdraft.commands.eval_text import Result, sections
from blockdraft.commands.flags import CutFlag, JsonFlag, TargetFlag, print_result
from blockdraft.console import warn
from blockdraft.settings import Compute, DataSettings, ServerSettings, require_at_least

USELESS_ACCEPTANCE_LENGTH = 1.2
WORRYING_LOOP_SHARE = 0.1


def _warn_of_misleading_figures(result: Result) -> None:
    if result["looping"] > WORRYING_LOOP_SHARE * result["prompts"]:
        warn(f"{result['looping']:,} of {result['prompts']:,} replies end in a loop, which inflates acceptance length.")
    if result["mtp_missing"]:
        warn(f"The target's MTP head is left out of the comparison. {result['mtp_missing']}")
    for drafter in result["drafters"]:
        which = f"{drafter['drafter']}: " if result["drafters"][1:] else ""
        if drafter["methods"][0]["acceptance_length"] < USELESS_ACCEPTANCE_LENGTH:
            warn(
                f"{which}The target accepts almost none of the drafts. `blockdraft check` finds misread settings, and "
                "`blockdraft train --init` adapts a drafter to this target and data."
            )
        if drafter["beyond_trained_length"]:
            warn(
                f"{which}{drafter['beyond_trained_length']:,} of {drafter['prompts']:,} replies end past "
                f"{drafter['trained_length']:,} tokens, the longest row that the drafter was trained on, and "
                "acceptance may fall there. `blockdraft train --recipe long --init` carries a drafter to longer "
                "contexts."
            )
    if "server" in result and not result["server"]["agrees"]:
        warn(f"{result['server']['engine']} does not get the acceptance length that blockdraft finds on its replies.")


def run(
    target: TargetFlag,
    drafter: Annotated[
        list[str],
        typer.Option(help="The drafter: a Hub id, a folder, a run or a checkpoint. Repeats."),
    ],
    data: DataSettings,
    sampling: ServerSettings,
    compute: Compute,
    tree_budget: Annotated[
        list[int] | None, typer.Option(help="Measure a tree of this many drafts. Repeats. Default: 15 to 255.")
    ] = None,
    speed: Annotated[bool, typer.Option("--speed", help="Also decode for real, and time every method.")] = False,
    speed_prompts: Annotated[int, typer.Option(help="How many of the prompts --speed decodes.")] = 8,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(help="Time batches of this many requests, and advise a number of drafts for them. Repeats."),
    ] = None,
    target_devices: CutFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a drafter's acceptance length on the target's own replies to the data's prompts.

    N-gram lookup and the target's MTP head, if it has one, are measured on the same replies.

    With --server, an engine that serves the last --drafter writes the replies, and its own figure is set beside ours.
    """
    from blockdraft.decoding import evaluate

    require_at_least(1, speed_prompts=speed_prompts)
    result = evaluate(
        target,
        drafter,
        tree_budgets=tree_budget or (),
        timed_prompts=speed_prompts if speed else 0,
        concurrency=concurrency or (),
        target_devices=target_devices,
        **asdict(data) | asdict(sampling) | asdict(compute),
    )
    print_result(result, "\n\n".join(sections(result)), as_json)
    _warn_of_misleading_figures(result)
