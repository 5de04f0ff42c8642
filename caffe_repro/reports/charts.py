"""Line charts and pictures for HTML reports."""

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_repro.reports.document import Figure

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 464, 30, 250  # the plot's place in chart.html's view box
_MOST_POINTS = 600


@dataclass(frozen=True)
class _Axis:
    ticks: dict[float, str]
    start: float
    end: float

    def place(self, value: float) -> float:
        low, high = min(self.ticks), max(self.ticks)
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)

    def labels(self) -> list[tuple[float, str]]:
        return [(self.place(value), label) for value, label in self.ticks.items()]


def line_chart(caption: str, series: Mapping[str, Points], x_label: str, logarithmic: bool = False) -> Figure | None:
    """None if there is nothing to draw."""
    if logarithmic:
        series = {name: [(x, math.log10(y)) for x, y in points if y > 0] for name, points in series.items()}
    series = {name: _thinned(points) for name, points in series.items() if points}
    if not series:
        return None
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_axis = _Axis(_ticks(xs, "{:,.0f}".format, least_step=1), _LEFT, _RIGHT)
    y_ticks = _ticks(ys, lambda y: f"{10**y:g}", least_step=1) if logarithmic else _ticks(ys, "{:g}".format)
    y_axis = _Axis(y_ticks, _BOTTOM, _TOP)
    lines = {name: [(x_axis.place(x), y_axis.place(y)) for x, y in points] for name, points in series.items()}
    values: dict[str, object] = {
        "lines": lines,
        "x_ticks": x_axis.labels(),
        "y_ticks": y_axis.labels(),
        "x_label": x_label,
    }
    return Figure(caption, "chart.html", values)


def _thinned(points: Points) -> Points:
    """Means of runs of points, so that a long run's page stays small."""
    if len(points) <= _MOST_POINTS:
        return points
    return [tuple(run.mean(axis=0)) for run in np.array_split(np.array(points), _MOST_POINTS)]


def _ticks(values: Sequence[float], label: Callable[[float], str], least_step: float = 0) -> dict[float, str]:
    """About five round values that enclose `values`."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5 or abs(high) / 5 or 1, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step + 1e-6)
    last = math.ceil(high / step - 1e-6)
    if first >= last:  # a constant is drawn across the middle, unless that would take the axis below 0
        first, last = first - (first != 0), first + 1
    return {index * step: label(index * step) for index in range(first, last + 1)}


def picture(caption: str, image: NDArray[np.uint8]) -> Figure:
    """`image` is grey, BGR or BGRA."""
    import cv2

    png = cv2.imencode(".png", image)[1].tobytes()
    return Figure(caption, "picture.html", {"png": base64.b64encode(png).decode(), "description": caption})
