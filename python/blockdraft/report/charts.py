"""The charts of one run, and those in which several runs are overlaid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, PercentFormatter

from blockdraft.report.axes import Chart, Curve, new_axes, plot, points_of, scale_to_usual_values, to_chart
from blockdraft.report.records import Json, Records

BLUE, GREY, ORANGE = "#2563eb", "#6b7280", "#d97706"
_ACCEPTANCE = ("Acceptance length", "Tokens gained per pass of the target. Plain decoding gains 1.")
_POSITIONS = ("Acceptance by position", "The share of rounds that accepted the draft at each position.")


@dataclass(frozen=True)
class _Series:
    """A figure of every step."""

    key: str
    title: str
    caption: str
    is_share: bool = False
    is_large: bool = False
    has_outliers: bool = False  # its first steps can be a hundred times the rest


_SERIES = (
    _Series("loss", "Loss", "On the training rows.", has_outliers=True),
    _Series("accuracy", "Accuracy", "Training slots whose likeliest token is the label.", is_share=True),
    _Series("tokens_per_second", "Throughput", "Tokens per second, through target and drafter.", is_large=True),
    _Series("reserved_gib", "Memory", "GiB reserved on the GPU. It should stay flat."),
    _Series("learning_rate", "Learning rate", "As scheduled."),
    _Series("gradient_norm", "Gradient norm", "Before clipping.", has_outliers=True),
)


def draw_charts(records: Records) -> Iterator[Chart]:
    """Those for which the run has figures so far."""
    curves = curves_of(records, BLUE)
    if "acceptance_length" in curves:
        yield _acceptance(records, curves["acceptance_length"])
    if "acceptance_by_position" in curves:
        axes = _position_axes([curves["acceptance_by_position"]])
        axes.bar(*curves["acceptance_by_position"].points.T, color=BLUE)
        yield to_chart(axes, *_POSITIONS)
    yield from (_over_steps(series, [curves[series.key]]) for series in _SERIES if series.key in curves)
    if timed := [line for line in records.steps if line.get("busy")]:
        yield _busy(records.workers, timed)


def draw_overlays(runs: Sequence[dict[str, Curve]]) -> Iterator[Chart]:
    """Of each run's `curves_of`. The page holds the legend, so that no name passes through matplotlib's markup."""

    def having(key: str) -> list[Curve]:
        return [curves[key] for curves in runs if key in curves]

    if lengths := having("acceptance_length"):
        axes = new_axes("step")
        _plot_all(axes, lengths, marker="o", markersize=3)
        axes.set_ylim(bottom=0.95)
        axes.set_xlim(left=0)
        yield to_chart(axes, *_ACCEPTANCE)
    if shares := having("acceptance_by_position"):
        axes = _position_axes(shares)
        _plot_all(axes, shares, marker="o", markersize=3)
        yield to_chart(axes, *_POSITIONS)
    yield from (_over_steps(series, curves) for series in _SERIES if (curves := having(series.key)))


def curves_of(records: Records, color: str, linestyle: str = "solid") -> dict[str, Curve]:
    """By the key of each figure that the run has, other than as zeros."""
    shares = list(enumerate(records.latest.get("acceptance_by_position") or [], 1))
    points = {series.key: points_of(records.steps, series.key) for series in _SERIES}
    points = {key: each for key, each in points.items() if each[:, 1].any()}
    points["acceptance_length"] = points_of(records.evaluations, "acceptance_length")
    points["acceptance_by_position"] = np.array(shares, dtype=float)
    return {key: Curve(each, color, linestyle) for key, each in points.items() if len(each)}


def _acceptance(records: Records, curve: Curve) -> Chart:
    axes, last = new_axes("step"), records.evaluations[-1]
    held_out = records.summary.get("held_out", True)
    _plot_all(axes, [curve], marker="o", markersize=4, label="held out" if held_out else "training rows")
    if held_out and (seen := last.get("training_acceptance_length")):
        axes.plot(last["step"], seen, "D", color=ORANGE, label="training rows")
    if lookup := records.summary.get("lookup_acceptance_length"):
        axes.axhline(lookup, color=GREY, linestyle="--", linewidth=1, label="n-gram lookup")
    axes.set_ylim(bottom=0.95)
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    return to_chart(axes, *_ACCEPTANCE)


def _position_axes(curves: Sequence[Curve]) -> Any:
    axes = new_axes("position in the block")
    axes.set(ylim=(0, 1), xlim=(0.4, max(len(curve.points) for curve in curves) + 0.6))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _over_steps(series: _Series, curves: Sequence[Curve]) -> Chart:
    axes = new_axes("step")
    _plot_all(axes, curves)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    outliers = scale_to_usual_values(axes, curves) if series.has_outliers else ""
    if series.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if series.is_large:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return to_chart(axes, series.title, f"{series.caption} {outliers}".strip())


def _busy(workers: list[str], lines: list[Json]) -> Chart:
    axes = new_axes("step")
    # A run may have been resumed with another number of workers.
    lines = [line for line in lines if len(line["busy"]) == len(workers)]
    for index, name in enumerate(workers):
        shares = [{"step": line["step"], "busy": line["busy"][index]} for line in lines]
        plot(axes, points_of(shares, "busy"), label=name, linestyle="--" if "target" in name else "-")
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if workers:
        axes.legend(frameon=False, fontsize="small", ncols=1 + (len(workers) > 4))
    return to_chart(axes, "Busy time", "Each worker's time spent computing. The busiest sets the pace.")


def _plot_all(axes: Any, curves: Sequence[Curve], **style: Any) -> None:
    for curve in curves:
        plot(axes, curve.points, color=curve.color, linestyle=curve.linestyle, **style)
