from pathlib import Path
from typing import Annotated

import typer

from blockdraft.commands.flags import JsonFlag, TargetFlag, integers, print_result
from blockdraft.settings import Compute


def run(
    target: TargetFlag,
    tokens: Annotated[str, typer.Option(help="One row of token ids, as 1,2,3.")],
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    compute: Compute,
    drafter: Annotated[str | None, typer.Option(help="A drafter: a Hub id or a folder.")] = None,
    anchors: Annotated[str, typer.Option(help="The positions at which it drafts, as 4,9.")] = "",
    taps: Annotated[str, typer.Option(help="The layers to write, as 1,3. Default: the drafter's.")] = "",
    gradients: Annotated[bool, typer.Option(help="Also write the loss and every gradient.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write logits and hidden states in float32, to compare with another implementation."""
    from blockdraft.tracing import trace

    ids = integers("--tokens", tokens)
    trace(
        target,
        [{"input_ids": ids, "loss_mask": [1] * len(ids)}],
        out,
        drafter=drafter,
        anchors=integers("--anchors", anchors),
        taps=integers("--taps", taps),
        gradients=gradients,
        compute=compute,
    )
    print_result({"out": str(out)}, f"Wrote {out}", as_json)
