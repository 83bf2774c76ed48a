"""What all charts share: their axes, their curves, their scale, and the SVG image that they become."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from blockdraft.report.records import Json

MAX_POINTS = 400  # a longer series is drawn as the means of this many stretches
USUAL_SHARE, HEADROOM = 0.9, 2  # a scale ends at most this many times above this quantile

Points = NDArray[np.float64]  # a row of (step, value) for each


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    url: str


@dataclass(frozen=True)
class Curve:
    points: Points
    color: str
    linestyle: str = "solid"


def new_axes(x_label: str) -> Any:
    axes = Figure(figsize=(5.2, 2.9), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set(xlabel=x_label, axisbelow=True)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
    return axes


def points_of(lines: Sequence[Json], key: str) -> Points:
    """Leaves out the lines that have no finite value."""
    points = np.array([(line["step"], line.get(key)) for line in lines], dtype=float).reshape(-1, 2)
    return np.compress(np.isfinite(points[:, 1]), points, axis=0)


def plot(axes: Any, points: Points, **style: Any) -> None:
    if len(points) > MAX_POINTS:
        points = np.array([stretch.mean(axis=0) for stretch in np.array_split(points, MAX_POINTS)])
    axes.plot(*points.T, **{"linewidth": 1.4, "marker": "." if len(points) < 20 else ""} | style)


def scale_to_usual_values(axes: Any, curves: Sequence[Curve]) -> str:
    """Ends the scale below any outliers, and marks them at its top. Returns a sentence on them for the caption."""
    limit = HEADROOM * max(np.quantile(curve.points[:, 1], USUAL_SHARE, method="lower") for curve in curves)
    steps, values = np.concatenate([curve.points for curve in curves]).T
    if limit <= 0:
        return ""
    top = 1.1 * values[values <= limit].max()
    if not (count := int((values > top).sum())):
        return ""
    axes.set_ylim(0, top)
    stretch = max(np.ptp(steps), 1) / MAX_POINTS
    for curve in curves:
        above = curve.points[curve.points[:, 1] > top, 0]
        marked = above[np.unique(above // stretch, return_index=True)[1]]  # one mark for those that would overlap
        axes.plot(marked, [top] * len(marked), "^", color=curve.color, markersize=5, clip_on=False)
    highest = values.max()
    value = f"{highest:,.0f}" if 100 <= highest < 1e6 else f"{highest:.3g}"
    place = f"{value} at step {steps[values.argmax()]:,.0f}"
    if count == 1:
        return f"▲ 1 point is above the scale: {place}."
    return f"▲ {count:,} points are above the scale, up to {place}."


def to_chart(axes: Any, title: str, caption: str) -> Chart:
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(title, caption, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}")
