"""What `prepare` and `regenerate` share: filling --out, and showing the result."""

import itertools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from blockdraft.data.building import Builder, Output
from blockdraft.data.rows import counted
from blockdraft.data.selection import select_sources
from blockdraft.data.sources import Source
from blockdraft.data.storage import store
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.errors import UserError


def write_rows(builder: Builder, out: Path, command: str) -> tuple[dict[str, Any], str]:
    """Returns the result, for --json and as text."""
    sources = select_sources(builder.data, builder.tokenizer, builder.seed, builder.progress)
    for file in (file for source in sources for file in source.files):
        if file.resolve().is_relative_to(out.resolve()):
            raise UserError(f"--out {out} holds {file.name}, which is part of --data. Name a new or empty folder.")
    with store.claim(out, command) as folder:
        [(_, counts)] = builder.build([Output(sources, folder, builder.key(sources))])
    each = list(map(asdict, counts))
    totals = {name: sum(source[name] for source in each) for name in each[0] if name != "name"}
    return totals | {"sources": each}, "\n".join(
        [*map(str, counts), f"Wrote {counted(totals['rows'], 'row')} to {out}"]
    )


def show_rows(out: Path, count: int, tokenizer: Tokenizer, *, as_json: bool) -> None:
    """Trained tokens are green on a terminal, and between double brackets anywhere else."""
    console = Console(file=sys.stderr if as_json else sys.stdout, soft_wrap=True)
    rows = Source(str(out), store.RowFolder(out, "").files()).records(count)
    for number, (_, row) in enumerate(rows, 1):
        text = Text(f"--- row {number}: {len(row['input_ids'])} tokens, {sum(row['loss_mask'])} trained\n")
        for trained, run in itertools.groupby(
            zip(row["input_ids"], row["loss_mask"], strict=True), lambda pair: pair[1]
        ):
            tokens = [token for token, _ in run]
            words = tokenizer.decode(tokens) if tokenizer.exists else f" {' '.join(map(str, tokens))} "
            words = "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in words)
            text.append(
                f"⟦{words}⟧" if trained and not console.color_system else words, "bold green" if trained else ""
            )
        console.print(text)
