from dataclasses import asdict
from typing import Annotated

import typer

from blockdraft.commands.flags import CutFlag, JsonFlag, TargetFlag, integers, print_result
from blockdraft.console import printable, say
from blockdraft.errors import UserError
from blockdraft.settings import Compute, SamplingSettings, TemplateSettings


def run(
    target: TargetFlag,
    sampling: SamplingSettings,
    template: TemplateSettings,
    compute: Compute,
    prompt: Annotated[str | None, typer.Option(help="A user's message, which goes through the chat template.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to go before it.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Token ids to continue instead, as in 1,2,3.")] = None,
    drafter: Annotated[
        str | None, typer.Option(help="A Hub id, a folder, a run or a checkpoint. Default: plain decoding.")
    ] = None,
    tree_budget: Annotated[int, typer.Option(help="Verify a tree of this many drafts each round. 0: a chain.")] = 0,
    target_devices: CutFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Decode one prompt. A drafter changes the speed, and not the text."""
    from blockdraft.decoding import generate

    if (prompt is None) == (tokens is None):
        raise UserError("Give either --prompt TEXT or --tokens 1,2,3.")
    result = generate(
        target,
        integers("--tokens", tokens or "") if prompt is None else prompt,
        drafter=drafter,
        tree_budget=tree_budget,
        system=system,
        on_text=None if as_json else lambda text: print(printable(text), end="", flush=True),
        target_devices=target_devices,
        **asdict(sampling) | asdict(template) | asdict(compute),
    )
    figures = {name: getattr(result, name) for name in ("rounds", "acceptance_length", "tokens_per_second")}
    print_result(asdict(result) | figures, ",".join(map(str, result.tokens)) if result.text is None else "", as_json)
    if result.rounds and not as_json:
        acceptance = f", acceptance length {result.acceptance_length:.2f}" if drafter else ""
        ending = ", cut off by --max-new-tokens" if result.cut_off else ""
        speed = f"{result.tokens_per_second:,.1f} tokens/s"
        say(f"{len(result.tokens):,} tokens in {result.rounds:,} rounds{acceptance}, {speed}{ending}")
