"""Finds patterns of layers that run better as one step. It goes by the graph, never by a net's name."""

from collections.abc import Collection, Sequence

from torch import Tensor

from caffe_repro.fast import unfolded
from caffe_repro.fast.conv_relu import ConvReLU
from caffe_repro.graph.ir import Value
from caffe_repro.layers.activation import ReLU
from caffe_repro.layers.convolution import Convolution
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.net.program import Step


def fuse(plan: Plan, steps: Sequence[Step], keep: Collection[Value]) -> list[Step]:
    """Layers fuse only where nothing else needs the value between them."""
    by_node = {planned.node: planned for planned in plan.layers}
    fused, absorbed = [], set()
    for step in steps:
        (first,) = step.layers
        if first in absorbed:
            continue
        readers = plan.graph.readers[step.tops[0]] if len(step.tops) == 1 and step.tops[0] not in keep else []
        if len(readers) == 1 and _is_plain_convolution(plan, first) and _is_plain_relu(second := by_node[readers[0]]):
            absorbed.add(second)
            step = _conv_relu(step, second)
        fused.append(step)
    return fused


def _is_plain_convolution(plan: Plan, planned: PlannedLayer) -> bool:
    layer = planned.layer
    return (
        type(layer) is Convolution
        and (layer.geometry.axis, len(layer.geometry.kernel)) == (1, 2)
        and all(planned.node.definition.propagate_down)
        and all(plan.params[i].shape == spec.shape for i, spec in zip(planned.params, planned.specs, strict=True))
    )


def _is_plain_relu(planned: PlannedLayer) -> bool:
    layer = planned.layer
    return type(layer) is ReLU and not layer.options.negative_slope and all(planned.node.definition.propagate_down)


def _conv_relu(step: Step, relu: PlannedLayer) -> Step:
    convolution = step.layers[0].layer
    assert isinstance(convolution, Convolution)

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        if any(convolution.geometry.overhangs(bottoms[0].shape[2:])):
            return relu.layer.forward(*step.compute(bottoms, params))
        weight, bias = params[0], params[1] if len(params) > 1 else None
        if unfolded.suits(weight, convolution.geometry, convolution.options.group):
            return [unfolded.unfolded_convolution(bottoms[0], weight, bias, convolution.geometry).relu_()]
        return [ConvReLU.apply(bottoms[0], weight, bias, convolution.geometry, convolution.options.group)]

    return Step((*step.layers, relu), compute)
