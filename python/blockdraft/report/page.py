"""RUN/report.html."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from blockdraft.errors import UserError
from blockdraft.hub import model_folder, with_adapter
from blockdraft.report.records import Json, Records
from blockdraft.report.rendering import page_path, refusing_bad_records, render, write_page


def write_report(run: str | Path, out: str | Path | None = None) -> Path:
    """Works on a run in progress too. Returns the page's path, which is `out` or RUN/report.html."""
    from blockdraft.report.charts import draw_charts

    run = Path(run).expanduser()
    records = Records.read(run)
    path = page_path(out) if out else run / "report.html"
    with refusing_bad_records(run):
        page = render(
            "page.html",
            name=run.resolve().name,
            run=records.latest,
            settings=records.settings,
            skipped=sum(bool(line.get("skipped")) for line in records.steps),
            charts=list(draw_charts(records)),
            sample=_sample(records),
        )
    return write_page(page, path)


def _sample(records: Records) -> Json | None:
    """The prompt, and the reply as (text, tokens) for each round."""
    if not (sample := records.summary.get("sample")):
        return None
    decode = _decoder(records.settings.get("target"), records.settings.get("adapter"))
    ends = list(itertools.accumulate([1, *sample["rounds"]]))  # the prefill gives the first token
    whole = decode(sample["reply"])
    # A character whose bytes span two rounds goes to the later one.
    cuts = [len(os.path.commonprefix([whole, decode(sample["reply"][:end])])) for end in ends]  # noqa: RUF071
    texts = [whole[start:end] for start, end in itertools.pairwise([0, *cuts])]
    return {"prompt": decode(sample["prompt"]), "rounds": list(zip(texts, [1, *sample["rounds"]], strict=True))}


def _decoder(target: str | None, adapter: str | None) -> Callable[[list[int]], str]:
    """Spells out the ids if the target has no tokenizer, or is out of reach from here."""
    from tokenizers import Tokenizer

    try:
        path = model_folder(with_adapter(target, adapter), weights=False) / "tokenizer.json" if target else None
    except UserError:
        path = None
    if path is None or not path.is_file():
        return lambda ids: "".join(f"{token} " for token in ids)
    tokenizer = Tokenizer.from_file(str(path))
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=False))
