"""A plan as pycaffe shows it: with Split layers, and with Caffe's choice of what a backward pass reaches."""

from collections import Counter
from dataclasses import dataclass, field

from caffe_repro.graph.ir import Value
from caffe_repro.net.plan import Plan, PlannedLayer


@dataclass(eq=False)
class Wired:
    name: str
    planned: PlannedLayer | None  # None for an inserted Split
    bottoms: list[Value]
    tops: list[Value]
    loss_weights: list[float]
    needs_backward: bool = False
    propagate_down: list[bool] = field(default_factory=list)


def wire(plan: Plan) -> list[Wired]:
    layers = _with_splits(plan)
    if plan.graph.header.force_backward:
        for layer in layers:
            layer.needs_backward, layer.propagate_down = True, [True] * len(layer.bottoms)
    else:
        _mark_those_above_learning(layers, plan)
        _unmark_those_below_no_loss(layers)
    return layers


def _with_splits(plan: Plan) -> list[Wired]:
    """Each value then has one use, so a layer's backward pass can overwrite its bottoms' diffs."""
    reads = Counter(bottom for node in plan.graph.nodes for bottom in node.bottoms)
    unclaimed: dict[Value, list[Value]] = {}
    layers = []
    for planned in plan.layers:
        node = planned.node
        bottoms = [unclaimed[bottom].pop(0) if bottom in unclaimed else bottom for bottom in node.bottoms]
        layer = Wired(node.name, planned, bottoms, list(node.tops), list(planned.loss_weights))
        layers.append(layer)
        for slot, (top, weight) in enumerate(zip(node.tops, planned.loss_weights, strict=True)):
            if (uses := reads[top] + bool(weight)) > 1:
                name = f"{top.name}_{node.name}_{slot}_split"
                copies = [Value(f"{name}_{number}") for number in range(uses)]
                layers.append(Wired(name, None, [top], copies, [weight, *[0.0] * (uses - 1)]))
                layer.loss_weights[slot], unclaimed[top] = 0.0, copies[bool(weight) :]
    return layers


def _mark_those_above_learning(layers: list[Wired], plan: Plan) -> None:
    above: set[Value] = set()
    for layer in layers:
        natural = [bottom in above for bottom in layer.bottoms]
        written = layer.planned.node.definition.propagate_down if layer.planned else ()
        params = layer.planned.params if layer.planned else ()
        layer.propagate_down = list(written) or natural
        layer.needs_backward = any(natural) or any(plan.params[index].lr_mult for index in params)
        if layer.needs_backward:
            above.update(layer.tops)


def _unmark_those_below_no_loss(layers: list[Wired]) -> None:
    given_a_diff: set[Value] = set()
    for layer in reversed(layers):
        layer.needs_backward &= any(layer.loss_weights) or not given_a_diff.isdisjoint(layer.tops)
        if layer.needs_backward:
            given_a_diff.update(b for b, wanted in zip(layer.bottoms, layer.propagate_down, strict=True) if wanted)
