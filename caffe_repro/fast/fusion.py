"""Replaces the reference steps of each matched pattern with one fused step."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from caffe_repro.fast.conv_block import ConvBlock
from caffe_repro.graph.ir import Value
from caffe_repro.layers.convolution import Convolution
from caffe_repro.net.patterns import convolution_blocks
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.net.program import Step


def fuse(plan: Plan, steps: Sequence[Step], keep: Collection[Value]) -> list[Step]:
    by_layer = {step.layers[0]: step for step in steps}
    for block in convolution_blocks(plan, keep):
        by_layer[block[0]] = _fused(block, [by_layer[block[0]], *(by_layer.pop(planned) for planned in block[1:])])
    return list(by_layer.values())


def _fused(layers: tuple[PlannedLayer, ...], steps: list[Step]) -> Step:
    convolution = layers[0].layer
    assert isinstance(convolution, Convolution)
    geometry = convolution.geometry
    block = ConvBlock(geometry, convolution.options.group, relu=len(layers) > 1, pool=len(layers) > 2)

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        if _is_eager(x) and x.numel() and not any(geometry.overhangs(x.shape[2:])):
            return [block(x, *params)]
        for step in steps:
            bottoms = step.compute(bottoms, params if step is steps[0] else ())
        return bottoms

    return Step(layers, compute)


def _is_eager(x: Tensor) -> bool:
    """Torch's own tools, applied to a whole net, get the plain operations that they know."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled(x.device.type)
        or torch._C._are_functorch_transforms_active()
    )
