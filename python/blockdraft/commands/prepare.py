from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, TargetFlag, print_result
from blockdraft.console import ProgressBar
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from blockdraft.settings import Compute, DataSettings

OutFlag = Annotated[Path, typer.Option(help="The folder for the token rows.")]
ShowFlag = Annotated[int, typer.Option(min=0, help="Print this many rows, with the trained tokens highlighted.")]
# Its released type is text.
SeedFlag = Annotated[str, typer.Option(metavar="<int>", help="Decides what --sample and --mix draw.")]


def _checked_seed(text: str) -> int:
    try:
        return Compute(seed=int(text)).seed
    except ValueError:
        raise UserError(f"--seed takes a whole number, not {text!r}.") from None


def run(
    target: TargetFlag,
    out: OutFlag,
    data: DataSettings,
    seed: SeedFlag = "0",
    show: ShowFlag = 0,
    as_json: JsonFlag = False,
) -> None:
    """Turn chats into token rows, with a loss mask from the target's own chat template."""
    from blockdraft.data.building import Builder
    from blockdraft.data.output import show_rows, write_rows
    from blockdraft.data.tokenizer import Tokenizer

    tokenizer = Tokenizer(model_folder(target, weights=False), data)
    with ProgressBar() as progress:
        result, text = write_rows(Builder(tokenizer, data, progress, seed=_checked_seed(seed)), out, "prepare")
    show_rows(out, show, tokenizer, as_json=as_json)
    print_result(result, text, as_json)
