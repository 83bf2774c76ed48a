from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, print_result


def run(
    run: Annotated[Path, typer.Argument(help="The folder of a run, finished or not.")], as_json: JsonFlag = False
) -> None:
    """Write RUN/report.html: one self-contained page of the run's figures, data and settings."""
    from blockdraft.report import write_report

    page = write_report(run)
    print_result({"report": str(page)}, f"Wrote {page}", as_json)
