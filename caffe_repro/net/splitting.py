"""How much memory a batch takes, and how to run it in pieces when that changes nothing."""

import math

from caffe_repro.layers.sources import FedSource
from caffe_repro.net.memory import FLOAT_BYTES
from caffe_repro.net.patterns import convolution_blocks
from caffe_repro.net.plan import Plan, PlannedLayer

_WORKING_COPIES = 3  # of the largest blob: two gradients and a library's workspace
_INDEX_BYTES = 8


def inseparable_layer(plan: Plan) -> PlannedLayer | None:
    """The first layer that makes the result for a batch other than the mean of the results for its pieces."""
    batch_sizes = {source.batch_size for source in plan.sources if isinstance(source, FedSource)}
    for planned in plan.layers:
        if len(batch_sizes) > 1 or not planned.layer.is_batch_separable(*plan.bottom_shapes(planned.node)):
            return planned
        for top, weight in zip(planned.node.tops, planned.loss_weights, strict=True):
            is_mean = plan.shapes[top] == ()
            # A mean must go nowhere else, and a weight on anything else makes a sum.
            if plan.graph.readers[top] if is_mean else weight:
                return planned
    return None


def activation_bytes(plan: Plan, training: bool, reduced_precision: bool) -> int:
    """An estimate for the plan's own batch, on the high side."""
    kept, largest = 0, 0
    fused = {planned for block in convolution_blocks(plan, [*plan.loss_weights]) for planned in block[:-1]}
    for planned in plan.layers:
        node, is_full = planned.node, planned.layer.arithmetic == "full"
        values = sum(math.prod(plan.shapes[top]) for top in node.tops)
        size = values * (2 if reduced_precision and not is_full else FLOAT_BYTES)
        if is_full and node.bottoms:
            size *= 4  # such layers are several torch operations, each with a result of its own
        largest = max(largest, size)
        if node.type == "Pooling":
            kept += values * _INDEX_BYTES
        if planned not in fused:
            kept += size
    return (kept if training else 0) + _WORKING_COPIES * largest


def even_pieces(numbers: range, largest: int) -> list[range]:
    """As few as possible, and as equal as possible, so that kernels see at most two shapes."""
    count = math.ceil(len(numbers) / largest)
    return [numbers[len(numbers) * piece // count : len(numbers) * (piece + 1) // count] for piece in range(count)]
