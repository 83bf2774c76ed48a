"""One page that compares several runs."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.errors import UserError
from blockdraft.report.records import Json, Records
from blockdraft.report.rendering import duration, page_path, refusing_bad_records, render, write_page

_COLORS = ("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#111827", "#0891b2", "#ec4899")
_STYLES = tuple(itertools.product(("solid", "dashed", "dotted"), _COLORS))  # CSS and matplotlib share these names


@dataclass(frozen=True)
class _Run:
    name: str
    color: str
    linestyle: str
    latest: Json
    figures: dict[str, str | None]


def write_comparison(runs: Iterable[str | Path], out: str | Path) -> Path:
    """Works on runs in progress too. Returns the page's path."""
    from blockdraft.report.charts import curves_of, draw_overlays

    path = page_path(out)
    folders = list(dict.fromkeys(Path(run).expanduser().resolve() for run in runs))
    if not 1 <= len(folders) <= len(_STYLES):
        raise UserError(f"One page can tell 1 to {len(_STYLES)} runs apart, not {len(folders)}. Name that many.")
    parent = os.path.commonpath([folder.parent for folder in folders])
    shown, curves, settings = [], [], []
    for folder, (linestyle, color) in zip(folders, _STYLES, strict=False):
        records = Records.read(folder)
        with refusing_bad_records(folder):
            latest = records.latest
            shown.append(_Run(str(folder.relative_to(parent)), color, linestyle, latest, _figures(latest)))
            curves.append(curves_of(records, color, linestyle))
        settings.append(records.settings)
    page = render(
        "comparison.html",
        runs=shown,
        lookups_differ=len({run.figures["n-gram lookup"] for run in shown} - {None}) > 1,
        charts=list(draw_overlays(curves)),
        settings=_differences(settings),
    )
    return write_page(page, path)


def _figures(latest: Json) -> dict[str, str | None]:
    def text(key: str, pattern: str) -> str | None:
        return None if latest.get(key) is None else format(latest[key], pattern)

    seconds = latest.get("seconds")
    return {
        "acceptance length": text("acceptance_length", ".2f"),
        "n-gram lookup": text("lookup_acceptance_length", ".2f"),
        "before training": text("initial_acceptance_length", ".2f"),
        "steps": text("steps", ","),
        "tokens": text("tokens", ","),
        "training time": duration(seconds) if seconds else None,
        "tokens per second": f"{(latest.get('tokens') or 0) / seconds:,.0f}" if seconds else None,
    }


def _differences(settings: Sequence[Json]) -> dict[str, list[Any]]:
    """Each run's value of the settings that differ, but for `out`, which always does."""
    keys = sorted({key for each in settings for key in each} - {"out"}, key=str)
    rows = {key: [None if each.get(key) == [] else each.get(key) for each in settings] for key in keys}
    return {key: values for key, values in rows.items() if any(value != values[0] for value in values)}
