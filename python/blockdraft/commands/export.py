from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, TargetFlag, print_result
from blockdraft.console import warn


def run(
    drafter: Annotated[str, typer.Argument(help="The drafter: a Hub id, a folder, a run or a checkpoint.")],
    target: TargetFlag,
    out: Annotated[Path, typer.Option(help="The folder to write, or for gguf the file.")],
    format: Annotated[str, typer.Option(help="hf (vLLM and SGLang), speculators (vLLM) or gguf (llama.cpp).")] = "hf",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a drafter for a serving engine. Refuses one whose meaning the format would change."""
    from blockdraft.export import export_drafter

    exported = export_drafter(drafter, target, out, format, overwrite=overwrite)
    for warning in exported.warnings:
        warn(warning)
    lines = [f"Wrote {exported.path}", *(f"{engine}: {line}" for engine, line in exported.launch.items())]
    result = {"drafter": str(exported.path), "format": format, "card": str(exported.card), "launch": exported.launch}
    print_result(result, "\n".join(lines), as_json)
