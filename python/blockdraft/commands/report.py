from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, print_result
from blockdraft.errors import UserError


def run(
    run: Annotated[Path, typer.Argument(help="The folder of a run, finished or not.")],
    others: Annotated[list[Path] | None, typer.Argument(help="More runs, to compare with it on one page.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The page to write, which several runs need. Default: RUN/report.html.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained page of a run's figures, data and settings, or one that compares several runs."""
    from blockdraft.report import write_comparison, write_report

    if not others:
        page = write_report(run, out)
    elif out:
        page = write_comparison([run, *others], out)
    else:
        raise UserError("A page that compares several runs belongs in none of them. Name it, as in --out runs.html.")
    print_result({"report": str(page)}, f"Wrote {page}", as_json)
