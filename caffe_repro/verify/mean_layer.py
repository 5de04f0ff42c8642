"""The layer in which an imported net subtracts its mean pixel. The paper and torchvision do that before the net."""

from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, PlannedLayer


def mean_layer(plan: Plan) -> PlannedLayer | None:
    """The first layer after the sources, if it adds a constant that never learns to each channel."""
    first = next((planned for planned in plan.layers if not isinstance(planned.layer, Source)), None)
    if first is None or first.node.type != "Bias" or len(first.params) != 1 or first.layer.options.axis != 1:
        return None
    offsets = plan.params[first.params[0]]
    return first if offsets.lr_mult == 0 and len(offsets.shape) == 1 else None
