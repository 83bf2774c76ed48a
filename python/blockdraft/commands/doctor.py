from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, exit_at_once, print_result
from blockdraft.settings import Compute


def run(
    device: Annotated[str | None, typer.Option(help="Test only cpu or cuda:N. Default: every GPU.")] = None,
    out: Annotated[Path, typer.Option(help="A folder on the disk that runs will be written to.")] = Path(),
    cache_dir: Annotated[
        Path | None, typer.Option(help="The cache of `plan` and `train`, which takes the measured rates.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test this machine's kernels, links between GPUs, training and disk. Exits 1 if a check fails.

    Under torchrun it tests NCCL too. It downloads nothing.
    """
    from blockdraft.doctor import describe_report, examine

    report = examine(device, out, Compute(cache_dir=cache_dir).cache, exit_at_once)
    if report is None:
        return
    print_result(report, describe_report(report), as_json)
    if not all(check["passed"] for check in report["checks"]):
        raise typer.Exit(1)
