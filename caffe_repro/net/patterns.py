"""Finds the runs of layers that the fast path does as one step. It goes by the graph, never by a net's name."""

from collections.abc import Callable, Collection

from caffe_repro.graph.ir import Value
from caffe_repro.layers.activation import ReLU
from caffe_repro.layers.convolution import Convolution
from caffe_repro.layers.pooling import PoolGeometry, Pooling
from caffe_repro.net.plan import Plan, PlannedLayer

Block = tuple[PlannedLayer, ...]

MOST_PIXEL_CHANNELS = 3
_TILE_CHANNELS = 64
_HALVING = PoolGeometry(kernel=(2, 2), stride=(2, 2), pad=(0, 0))


def convolution_blocks(plan: Plan, keep: Collection[Value]) -> list[Block]:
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


def convolution_stacks(plan: Plan, keep: Collection[Value]) -> list[list[Block]]:
    """The blocks that the Triton kernels can run, in runs where only the next block needs each one's top."""
    stacks: dict[Value, list[Block]] = {}  # by their tops
    for block in filter(_suits_kernels, convolution_blocks(plan, keep)):
        (bottom,), (top,) = block[0].node.bottoms, block[-1].node.tops
        is_private = bottom not in keep and len(plan.graph.readers[bottom]) == 1
        stacks[top] = [*(stacks.pop(bottom, ()) if is_private else ()), block]
    return list(stacks.values())


def _suits_kernels(block: Block) -> bool:
    layer, (outputs, inputs, *_) = block[0].layer, block[0].specs[0].shape
    assert isinstance(layer, Convolution)
    geometry, reads_pixels = layer.geometry, inputs <= MOST_PIXEL_CHANNELS
    window = geometry.kernel, geometry.pad
    return (
        len(block) > 1
        and (layer.options.group, layer.options.bias_term) == (1, True)
        and geometry.stride == geometry.dilation == (1, 1)
        and (window == ((3, 3), (1, 1)) or (window == ((1, 1), (0, 0)) and not reads_pixels))
        and outputs % _TILE_CHANNELS == 0
        and (reads_pixels or inputs % _TILE_CHANNELS == 0)
    )


def fp8_convolutions(plan: Plan) -> list[PlannedLayer]:
    """Those that read pixels stay in bf16, which holds every byte exactly."""
    convolutions = (block[0] for block in convolution_blocks(plan, plan.graph.outputs) if _suits_kernels(block))
    return [planned for planned in convolutions if planned.specs[0].shape[1] > MOST_PIXEL_CHANNELS]


def _is_plain(planned: PlannedLayer) -> bool:
    node = planned.node
    return len(node.bottoms) == len(node.tops) == 1 and all(node.definition.propagate_down)


def _is_convolution(plan: Plan, planned: PlannedLayer) -> bool:
    layer = planned.layer
    return (
        type(layer) is Convolution
        and (layer.geometry.axis, len(layer.geometry.kernel)) == (1, 2)
        and not layer.needs_channels_first(planned.specs[0].shape)
        and not plan.reshapes_params(planned)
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
