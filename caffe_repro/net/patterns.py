"""Finds the runs of layers that the fast path does as one step. It goes by the graph, never by a net's name."""

from collections.abc import Callable, Collection

from caffe_repro.graph.ir import Value
from caffe_repro.layers.activation import ReLU
from caffe_repro.layers.convolution import Convolution
from caffe_repro.layers.pooling import PoolGeometry, Pooling
from caffe_repro.net.plan import Plan, PlannedLayer

_HALVING = PoolGeometry(kernel=(2, 2), stride=(2, 2), pad=(0, 0))


def convolution_blocks(plan: Plan, keep: Collection[Value]) -> list[tuple[PlannedLayer, ...]]:
    """Each 2-D convolution, with the ReLU and then the 2x2 max pooling that follow it, where they do.

    A layer joins only if nothing else needs the value between it and the one before.
    """
    by_node = {planned.node: planned for planned in plan.layers}
    followers: tuple[Callable[[Plan, PlannedLayer], bool], ...] = (_is_relu, _is_halving)
    blocks = []
    for first in plan.layers:
        if not (_is_plain(first) and _is_convolution(plan, first)):
            continue
        block = [first]
        for fits in followers:
            (top,) = block[-1].node.tops
            readers = [by_node[reader] for reader in plan.graph.readers[top]]
            if top in keep or len(readers) != 1 or not (_is_plain(readers[0]) and fits(plan, readers[0])):
                break
            block += readers
        blocks.append(tuple(block))
    return blocks


def _is_plain(planned: PlannedLayer) -> bool:
    node = planned.node
    return len(node.bottoms) == len(node.tops) == 1 and all(node.definition.propagate_down)


def _is_convolution(plan: Plan, planned: PlannedLayer) -> bool:
    layer, blobs = planned.layer, zip(planned.params, planned.specs, strict=True)
    return (
        type(layer) is Convolution
        and (layer.geometry.axis, len(layer.geometry.kernel)) == (1, 2)
        and all(plan.params[index].shape == spec.shape for index, spec in blobs)
    )


def _is_relu(plan: Plan, planned: PlannedLayer) -> bool:
    return type(planned.layer) is ReLU and not planned.layer.options.negative_slope


def _is_halving(plan: Plan, planned: PlannedLayer) -> bool:
    layer = planned.layer
    return (
        type(layer) is Pooling
        and layer.method == "MAX"
        and not layer.options.global_pooling
        and layer.geometry(*plan.bottom_shapes(layer.node)) == _HALVING
    )
