"""Replaces reference steps with faster ones, by pattern. Each falls back to those that it replaced."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from caffe_repro.data.augment import Crops
from caffe_repro.fast import opt_in, products
from caffe_repro.fast.conv_block import ConvBlock, channels_last
from caffe_repro.graph.ir import Value
from caffe_repro.layers.convolution import Convolution
from caffe_repro.layers.inner_product import InnerProduct
from caffe_repro.layers.pooling import Pooling
from caffe_repro.layers.recurrent import LSTM, RNN, Recurrent
from caffe_repro.net.patterns import MOST_PIXEL_CHANNELS, Block, convolution_blocks, convolution_stacks
from caffe_repro.net.plan import Plan
from caffe_repro.net.program import Step

_FEWEST_VALUES_TO_REARRANGE = 2**15


def fuse_blocks(plan: Plan, steps: Sequence[Step], keep: Collection[Value]) -> list[Step]:
    by_layer = {step.layers[0]: step for step in steps}
    for block in convolution_blocks(plan, keep):
        by_layer[block[0]] = _fused(block, [by_layer[block[0]], *(by_layer.pop(planned) for planned in block[1:])])
    for planned, step in by_layer.items():
        if (faster := _ALONE.get(type(planned.layer))) and not plan.reshapes_params(planned):
            by_layer[planned] = faster(step)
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
    # On less than this the kernel overhangs, which Caffe allows and torch does not.
    least_height, least_width = geometry.overhangs((0, 0))

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        if is_eager() and x.numel() and x.shape[2] >= least_height and x.shape[3] >= least_width:
            return [block(x, *params)]
        return _one_by_one(steps, bottoms, params)

    return Step(layers, compute)


def _turned(step: Step) -> Step:
    """Has a large InnerProduct, LSTM or RNN do its products by `products.affine`."""
    layer, specs = step.layers[0].layer, step.layers[0].specs
    is_unusual = isinstance(layer, InnerProduct) and (layer.options.transpose or layer.options.axis < 1)
    if is_unusual or not all(layer.node.definition.propagate_down) or not products.gains_by_turning(specs[0].shape):
        return step

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        if not is_eager():
            return step.compute(bottoms, params)
        if isinstance(layer, Recurrent):
            return layer.unrolled(products.affine, *bottoms, **{s.name: p for s, p in zip(specs, params, strict=True)})
        return [products.affine(bottoms[0].flatten(layer.options.axis), *params).contiguous()]

    return Step(step.layers, compute)


def _across_channels(step: Step) -> Step:
    """On a CPU, torch pools many channels at once only if they lie side by side."""

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        gains = x.is_cpu and x.numel() >= _FEWEST_VALUES_TO_REARRANGE and is_eager()
        return step.compute([channels_last(x) if gains else x], params)

    return Step(step.layers, compute)


_ALONE: dict[type, Callable[[Step], Step]] = {
    InnerProduct: _turned,
    LSTM: _turned,
    RNN: _turned,
    Pooling: _across_channels,
}


def _stacked(blocks: list[Step]) -> Step:
    from caffe_repro.fast.kernels import stack

    pools = [block.layers[-1].node.type == "Pooling" for block in blocks]

    def compute(bottoms: Sequence[Tensor | Crops], params: Sequence[Tensor]) -> Sequence[Tensor]:
        (x,) = bottoms
        if not (is_eager() and all(x.shape) and opt_in.runs_convolution_kernels(params[0].device)):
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


def is_eager() -> bool:
    """Torch's own tools, applied to a whole net, get the plain operations that they know."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
    )
