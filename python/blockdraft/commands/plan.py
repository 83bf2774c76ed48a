from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.config_file import ConfigFlag
from blockdraft.commands.flags import JsonFlag, TargetFlag, given_flags, print_result
from blockdraft.console import warn
from blockdraft.settings import Compute, DataSettings, EvalData, FeatureServers, ReplySettings, Tracking, TrainSettings


def run(
    context: typer.Context,
    target: TargetFlag,
    data: DataSettings,
    replies: ReplySettings,
    settings: TrainSettings,
    evaluation: EvalData,
    compute: Compute,
    tracking: Tracking,
    features: FeatureServers,
    gpus: Annotated[str | None, typer.Option(help="Plan for these GPUs in place of this machine's: 8xH200.")] = None,
    reply_tokens: Annotated[
        int | None,
        typer.Option(help="The mean length to assume for replies that are still to be written. Default: 512."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Ignored, so that a train command works as it is.")] = None,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the placement, peak memory, hours and disk of the whole job, without loading weights."""
    from blockdraft.training.job import Job
    from blockdraft.training.planning import describe_plan, plan_job

    plan = plan_job(
        Job(target, data, replies, settings, evaluation, compute, tracking, features, given_flags(context)),
        gpus,
        reply_tokens,
    )
    for warning in plan["warnings"]:
        warn(warning)
    print_result(plan, describe_plan(plan), as_json)
