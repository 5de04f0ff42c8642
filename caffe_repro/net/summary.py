"""Shapes, parameters, multiply-accumulates and receptive fields, layer by layer."""

import math
from dataclasses import dataclass

from caffe_repro.graph.ir import Value
from caffe_repro.layers.base import Window
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.proto.schema import Shape

Field = tuple[Window, ...] | None  # per spatial axis, in input pixels


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    top_shapes: tuple[Shape, ...]
    blob_shapes: tuple[Shape, ...]
    params: int  # that the layer owns, so a shared blob counts once
    multiply_accumulates: int  # per sample
    receptive_field: Shape | None


def summarize(plan: Plan) -> list[LayerSummary]:
    batch = next((plan.shapes[value][0] for value in plan.inputs.values() if plan.shapes[value]), 1) or 1
    fields: dict[Value, Field] = {}
    rows = []
    for planned in plan.layers:
        node, bottoms = planned.node, plan.bottom_shapes(planned.node)
        if isinstance(planned.layer, Source):
            fields |= {top: (Window(1, 1),) * (len(plan.shapes[top]) - 2) or None for top in node.tops}
        else:
            fields |= dict.fromkeys(node.tops, _receptive_field(planned, bottoms, fields))
        field = fields[node.tops[0]] if node.tops else None
        owned = {index for index in planned.params if plan.params[index].owner is node}
        rows.append(
            LayerSummary(
                node.name,
                node.type,
                tuple(plan.shapes[top] for top in node.tops),
                tuple(spec.shape for spec in planned.specs),
                sum(math.prod(plan.params[index].shape) for index in owned),
                planned.layer.multiply_accumulates(*bottoms) // batch,
                tuple(window.extent for window in field) if field else None,
            )
        )
    return rows


def _receptive_field(planned: PlannedLayer, bottoms: list[Shape], fields: dict[Value, Field]) -> Field:
    """Where branches meet, the widest of them."""
    windows = planned.layer.windows(*bottoms)
    below = [field for bottom in planned.node.bottoms if (field := fields[bottom])]
    if windows is None or not below:
        return None
    widest = tuple(map(max, zip(*below, strict=False)))
    if not windows:
        return widest
    if len(windows) != len(widest):
        return None
    return tuple(
        Window(seen.extent + (window.extent - 1) * seen.stride, seen.stride * window.stride)
        for seen, window in zip(widest, windows, strict=True)
    )
