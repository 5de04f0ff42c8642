"""Replaces the reference steps of each matched pattern with one fused step."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from caffe_repro.data.augment import Crops
from caffe_repro.fast import opt_in
from caffe_repro.fast.conv_block import ConvBlock
from caffe_repro.graph.ir import Value
from caffe_repro.layers.convolution import Convolution
from caffe_repro.net.patterns import MOST_PIXEL_CHANNELS, Block, convolution_blocks, convolution_stacks
from caffe_repro.net.plan import Plan
from caffe_repro.net.program import Step


def fuse_blocks(plan: Plan, steps: Sequence[Step], keep: Collection[Value]) -> list[Step]:
    by_layer = {step.layers[0]: step for step in steps}
    for block in convolution_blocks(plan, keep):
        by_layer[block[0]] = _fused(block, [by_layer[block[0]], *(by_layer.pop(planned) for planned in block[1:])])
    return list(by_layer.values())


def fuse_stacks(plan: Plan, steps: Sequence[Step], keep: Collection[Value], in_fp8: bool) -> list[Step]:
    """Of steps that are fused blocks in bf16. Without FP8, only the convolutions that read pixels gain."""
    by_layer = {step.layers[0]: step for step in steps}
    for stack in convolution_stacks(plan, keep):
        first, *rest = (block[0] for block in stack)
        if in_fp8:
            by_layer[first] = _stacked([by_layer[first], *map(by_layer.pop, rest)])
        elif first.specs[0].shape[1] <= MOST_PIXEL_CHANNELS:
            by_layer[first] = _stacked([by_layer[first]])
    return list(by_layer.values())


def _fused(layers: Block, steps: list[Step]) -> Step:
    convolution = layers[0].layer
    assert isinstance(convolution, Convolution)
    geometry = convolution.geometry
    block = ConvBlock(geometry, convolution.options.group, relu=len(layers) > 1, pool=len(layers) > 2)

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        if is_eager(x) and x.numel() and not any(geometry.overhangs(x.shape[2:])):
            return [block(x, *params)]
        return _one_by_one(steps, bottoms, params)

    return Step(layers, compute)


def _stacked(blocks: list[Step]) -> Step:
    from caffe_repro.fast.kernels import stack

    pools = [block.layers[-1].node.type == "Pooling" for block in blocks]

    def compute(bottoms: Sequence[Tensor | Crops], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        if not (is_eager(params[0]) and all(x.shape) and opt_in.runs_convolution_kernels(params[0].device)):
            return _one_by_one(blocks, [x.finished() if isinstance(x, Crops) else x], params)
        if isinstance(x, Tensor) and x.shape[1] <= MOST_PIXEL_CHANNELS and x.requires_grad and torch.is_grad_enabled():
            (x,) = blocks[0].compute([x], params[:2])
            return [stack.run(x, params[2:], pools[1:]) if pools[1:] else x]
        return [stack.run(x, params, pools)]

    return Step(tuple(planned for block in blocks for planned in block.layers), compute, reads_crops=True)


def _one_by_one(steps: Sequence[Step], bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
    for step in steps:
        bottoms, params = step.compute(bottoms, params[: len(step.params)]), params[len(step.params) :]
    return bottoms


def is_eager(x: Tensor) -> bool:
    """Torch's own tools, applied to a whole net, get the plain operations that they know."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled(x.device.type)
        or torch._C._are_functorch_transforms_active()
    )
