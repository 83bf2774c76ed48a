"""RUN/report.html."""

import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from blockdraft.report.records import Json, Records


def write_report(run: str | Path) -> Path:
    """Works on a run in progress too. Returns the page's path."""
    import jinja2

    from blockdraft.report.charts import draw_charts

    run = Path(run).expanduser()
    records = Records.read(run)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters |= {"duration": _duration, "plain": _plain}
    try:
        page = environment.get_template("page.html").render(
            name=run.resolve().name,
            run=records.latest,
            settings=records.settings,
            skipped=sum(bool(line.get("skipped")) for line in records.steps),
            charts=list(draw_charts(records)),
            sample=_sample(records),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"The metrics or the summary of {run} is not as `train` writes it: {error!r}.") from error
    partial = run / f"report.{os.getpid()}.partial"  # `train` and `report` may write at once
    partial.write_text(page, encoding="utf-8", errors="replace")
    return partial.replace(run / "report.html")


def _sample(records: Records) -> Json | None:
    """The prompt, and the reply as (text, tokens) for each round."""
    if not (sample := records.summary.get("sample")):
        return None
    decode = _decoder(records.settings.get("target"))
    ends = list(itertools.accumulate([1, *sample["rounds"]]))  # the prefill gives the first token
    whole = decode(sample["reply"])
    # A character whose bytes span two rounds goes to the later one.
    cuts = [len(os.path.commonprefix([whole, decode(sample["reply"][:end])])) for end in ends]  # noqa: RUF071
    texts = [whole[start:end] for start, end in itertools.pairwise([0, *cuts])]
    return {"prompt": decode(sample["prompt"]), "rounds": list(zip(texts, [1, *sample["rounds"]], strict=True))}


def _decoder(target: str | None) -> Callable[[list[int]], str]:
    """Spells out the ids if the target has no tokenizer, or is out of reach from here."""
    from tokenizers import Tokenizer

    try:
        path = model_folder(target, weights=False) / "tokenizer.json" if target else None
    except UserError:
        path = None
    if path is None or not path.is_file():
        return lambda ids: "".join(f"{token} " for token in ids)
    tokenizer = Tokenizer.from_file(str(path))
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=False))


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
