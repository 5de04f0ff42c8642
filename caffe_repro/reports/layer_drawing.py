"""The net drawn as a commit graph is, one layer to a row, and coloured by error."""

import math
from collections.abc import Sequence

from caffe_repro.reports.document import Figure
from caffe_repro.verify.comparison import Aspect, Comparison, LayerResult

ASPECTS: dict[Aspect, str] = {"forward": "Own forward", "gradient": "Own gradient", "end to end": "End-to-end"}

_ROW, _LANE, _TOP = 22, 14, 76
_LETTER = 8  # the width of a wide one
_WIDEST_GRAPH = 110
_LONGEST_NAME, _LONGEST_TYPE = 28, 18
_DECADES = 4  # on either side of the tolerance, from the palest colour to the strongest


def error_text(error: float | None) -> str | None:
    return None if error is None else f"{error:.1e}" if error else "0"


def net_figure(comparison: Comparison) -> Figure:
    layers, tolerance = comparison.layers, comparison.tolerance or 1e-12
    lanes = _lanes(layers)
    spacing = min(_LANE, _WIDEST_GRAPH / (max(lanes) + 1))
    points = [(round(10 + lane * spacing, 1), _TOP + row * _ROW) for row, lane in enumerate(lanes)]
    first = comparison.first_divergence
    captions = [(_tail(layer.name, _LONGEST_NAME), _tail(layer.type, _LONGEST_TYPE)) for layer in layers]
    rows = [
        {
            "point": point,
            "layer": layer,
            "label": label,
            "type": type_name,
            "is_first": layer is first,
            "cells": [(error_text(layer.worst(a)), _colour(layer.worst(a), tolerance)) for a in ASPECTS],
        }
        for point, layer, (label, type_name) in zip(points, layers, captions, strict=True)
    ]
    edges = [
        _edge(points[source], end) for end, layer in zip(points, layers, strict=True) for source in layer.inputs_from
    ]
    legend = [(f"{tolerance * 10**power:.0e}", _colour(tolerance * 10**power, tolerance)) for power in range(-4, 5, 2)]
    values = {
        "rows": rows,
        "edges": edges,
        "legend": legend,
        "titles": [title.replace("-", " ").rsplit(maxsplit=1) for title in ASPECTS.values()],
        "left": max(x for x, _ in points) + 14,
        "caption_width": _LETTER * (2 + max(len(label + type_name) for label, type_name in captions)),
        "top": _TOP,
        "height": _TOP + len(layers) * _ROW,
    }
    return Figure("The net, coloured by error", "layer_errors.svg", {**values})


def _tail(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


def _lanes(layers: Sequence[LayerResult]) -> list[int]:
    """A layer's lane stays free of others until its last reader, which may then take it over."""
    last_reader = {source: row for row, layer in enumerate(layers) for source in layer.inputs_from}
    busy_until: list[int] = []
    lanes: list[int] = []
    for row in range(len(layers)):
        free = [lane for lane, until in enumerate(busy_until) if until <= row] or [len(busy_until)]
        inherited = [lanes[source] for source in layers[row].inputs_from if lanes[source] in free]
        lanes.append(min(inherited or free))
        busy_until[lanes[-1] : lanes[-1] + 1] = [last_reader.get(row, row)]
    return lanes


def _edge(start: tuple[float, int], end: tuple[float, int]) -> str:
    """Down the source's lane, then across in the last row."""
    (x0, y0), (x1, y1) = start, end
    return f"M{x0} {y0}V{y1 - _ROW}C{x0} {y1 - _ROW // 2} {x1} {y1 - _ROW // 2} {x1} {y1}"


def _colour(error: float | None, tolerance: float) -> str | None:
    """Blues up to the tolerance and oranges to reds beyond it, which no common colour blindness confuses."""
    if error is None:
        return None
    share = min(1.0, abs(math.log10(max(error, 1e-30) / tolerance)) / _DECADES)
    return (
        f"hsl(205 75% {68 + 26 * share:.0f}%)"
        if error <= tolerance
        else f"hsl({40 - 38 * share:.0f} 95% {72 - 10 * share:.0f}%)"
    )
