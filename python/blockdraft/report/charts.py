"""The report's charts, each an SVG image."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from blockdraft.report.records import Json, Records

MAX_POINTS = 400  # a longer series is drawn as the means of this many stretches
BLUE, GREY, ORANGE = "#2563eb", "#6b7280", "#d97706"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    url: str


def draw_charts(records: Records) -> Iterator[Chart]:
    """Those for which the run has figures so far."""
    if records.evaluations:
        yield _acceptance(records)
    if shares := records.latest.get("acceptance_by_position"):
        yield _positions(shares)
    series = [
        ("loss", "Loss", "On the training rows.", None),
        (
            "accuracy",
            "Accuracy",
            "Training slots whose likeliest token is the label.",
            PercentFormatter(1),
        ),
        ("tokens_per_second", "Throughput", "Tokens per second, through target and drafter.", EngFormatter(sep="")),
        ("reserved_gib", "Memory", "GiB reserved on the GPU. It should stay flat.", None),
        ("learning_rate", "Learning rate", "As scheduled.", None),
        ("gradient_norm", "Gradient norm", "Before clipping.", None),
    ]
    for key, title, caption, formatter in series:
        if any(line.get(key) for line in records.steps):
            axes = _axes("step")
            _plot(axes, records.steps, [line.get(key) for line in records.steps], color=BLUE)
            _start_at_zero(axes)
            if formatter:
                axes.yaxis.set_major_formatter(formatter)
            yield _chart(axes, title, caption)
    if timed := [line for line in records.steps if line.get("busy")]:
        yield _busy(records.workers, timed)


def _acceptance(records: Records) -> Chart:
    axes, lines = _axes("step"), records.evaluations
    held_out = records.summary.get("held_out", True)
    lengths = [line["acceptance_length"] for line in lines]
    _plot(axes, lines, lengths, color=BLUE, marker="o", markersize=4, label="held out" if held_out else "training rows")
    if held_out and (seen := lines[-1].get("training_acceptance_length")):
        axes.plot(lines[-1]["step"], seen, "D", color=ORANGE, label="training rows")
    if lookup := records.summary.get("lookup_acceptance_length"):
        axes.axhline(lookup, color=GREY, linestyle="--", linewidth=1, label="copying from the context")
    axes.set_ylim(bottom=0.95)
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    return _chart(axes, "Acceptance length", "Tokens gained per pass of the target. Plain decoding gains 1.")


def _positions(shares: list[float]) -> Chart:
    axes = _axes("position in the block")
    axes.bar(range(1, len(shares) + 1), shares, color=BLUE)
    axes.set(ylim=(0, 1), xlim=(0.4, len(shares) + 0.6))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _chart(axes, "Acceptance by position", "The share of rounds that accepted the draft at each position.")


def _busy(workers: list[str], lines: list[Json]) -> Chart:
    axes = _axes("step")
    for index, name in enumerate(workers):
        # A run may have been resumed with another number of workers.
        shares = [line["busy"][index] if len(line["busy"]) == len(workers) else None for line in lines]
        _plot(axes, lines, shares, label=name, linestyle="--" if "target" in name else "-")
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if workers:
        axes.legend(frameon=False, fontsize="small", ncols=1 + (len(workers) > 4))
    return _chart(axes, "Busy time", "Each worker's time spent computing. The busiest sets the pace.")


def _axes(x_label: str) -> Any:
    axes = Figure(figsize=(5.2, 2.9), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set(xlabel=x_label, axisbelow=True)
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))
    return axes


def _plot(axes: Any, lines: list[Json], values: list[float | None], **style: Any) -> None:
    points = np.array([(line["step"], value) for line, value in zip(lines, values, strict=True)], dtype=float)
    points = points[np.isfinite(points[:, 1])]
    if len(points) > MAX_POINTS:
        points = np.array([stretch.mean(axis=0) for stretch in np.array_split(points, MAX_POINTS)])
    axes.plot(*points.T, **{"linewidth": 1.4, "marker": "." if len(points) < 20 else ""} | style)


def _start_at_zero(axes: Any) -> None:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _chart(axes: Any, title: str, caption: str) -> Chart:
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(title, caption, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}")
