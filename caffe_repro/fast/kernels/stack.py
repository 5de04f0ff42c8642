"""Runs a stack of convolution blocks, whose activations and gradients stay in FP8 from one block to the next.

A tensor's scale comes from a bound on its values: the largest magnitude in its input, as measured, times the largest
sum of magnitudes in a filter. So nothing can overflow, whatever the input's range, and no history has to be kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from caffe_repro.data.augment import Crops
from caffe_repro.fast.conv_block import channels_last
from caffe_repro.fast.kernels import convolution, epilogue, pixels, tiles
from caffe_repro.fast.kernels.tiles import Scaled, by_pixel
from caffe_repro.net.patterns import MOST_PIXEL_CHANNELS

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class _Kept:
    """What a block's backward pass needs."""

    x: Scaled | Tensor | Crops
    filters: Scaled | None  # None for a block that reads pixels
    codes: Tensor | None
    unpooled_shape: tuple[int, int, int, int]  # indexed by pixel


def run(x: Tensor | Crops, params: Sequence[Tensor], pools: Sequence[bool]) -> Tensor:
    """`params` are each block's float32 weight and bias. The result is bf16. Pixels get no gradient."""
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (x, *params)):
        return _Differentiable.apply(x, pools, *params)
    return _forward(x, params, pools, training=False)[0]


def _gain(weight: Tensor, summed_axis: int) -> Tensor:
    return torch.linalg.vector_norm(weight, 1, (summed_axis, 2, 3)).amax()


def _forward(
    batch: Tensor | Crops, params: Sequence[Tensor], pools: Sequence[bool], training: bool
) -> tuple[Tensor, list[_Kept]]:
    count, channels, height, width = batch.shape
    x: Scaled | Tensor | Crops = batch
    if isinstance(batch, Tensor) and channels > MOST_PIXEL_CHANNELS:
        x = tiles.quantized(batch, _VALUES, crossed=training)
    kept = []
    for remaining, weight, bias, pool in zip(
        reversed(range(len(pools))), params[::2], params[1::2], pools, strict=True
    ):
        unpooled_shape = (height, width, count, len(weight))
        height, width = ((height + 1) // 2, (width + 1) // 2) if pool else (height, width)
        dtype = _VALUES if remaining else torch.bfloat16
        y = tiles.empty((height, width, count, len(weight)), dtype, weight.device, crossed=training)
        codes = epilogue.codes_for(y.plain) if pool and training else None
        filters = tiles.quantized(weight, _VALUES, crossed=training) if isinstance(x, Scaled) else None
        bound = y.largest  # not read for bf16
        if remaining:
            largest = torch.linalg.vector_norm(x, torch.inf) if isinstance(x, Tensor) else x.largest
            bound = torch.addcmul(torch.linalg.vector_norm(bias, torch.inf), largest, _gain(weight, 1))
        convolution.forward(x, filters or weight, bias, bound, y, codes, pool)
        if training:
            kept.append(_Kept(x.crossed_only() if isinstance(x, Scaled) else x, filters, codes, unpooled_shape))
        x = y
    return y.plain.permute(2, 3, 0, 1), kept


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | Crops, pools: Sequence[bool], *params: Tensor) -> Tensor:
        y, ctx.kept = _forward(x, params, pools, training=True)
        ctx.save_for_backward(y, *params[::2])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        y, *weights = ctx.saved_tensors
        # The list is emptied block by block, which frees the activations before the largest gradients come.
        kept = list(ctx.kept) if torch._C._autograd._get_current_graph_task_keep_graph() else ctx.kept
        of_input, _, *of_params = ctx.needs_input_grad
        input_diff, param_diffs = _backward(diff, y, weights, kept, of_input, of_params)
        return input_diff, None, *(d if wanted else None for d, wanted in zip(param_diffs, of_params, strict=True))


def _backward(
    top_diff: Tensor, y: Tensor, weights: list[Tensor], kept: list[_Kept], of_input: bool, of_params: list[bool]
) -> tuple[Tensor | None, list[Tensor | None]]:
    top_diff, last = channels_last(top_diff), kept[-1]
    if last.codes is not None:
        height, width, count, channels = last.unpooled_shape
        top_diff, bias_diff = epilogue.unpool(top_diff, y, last.codes, torch.Size((count, channels, height, width)))
    elif isinstance(last.x, Scaled):
        top_diff, bias_diff = epilogue.masked(top_diff, y)
    if not isinstance(last.x, Scaled):
        return None, [*pixels.gradients(last.x, by_pixel(top_diff), by_pixel(y) if last.codes is None else None)]

    diffs: list[Tensor | None] = [None] * len(of_params)
    diff = tiles.quantized(top_diff, _GRADIENTS, crossed=True)
    diffs[-1] = bias_diff
    while kept:
        block, index = kept.pop(), len(kept)
        if not isinstance(block.x, Scaled):
            diffs[0] = pixels.gradients(block.x, diff.plain)[0].mul_(diff.numbers[0])
            break
        assert block.filters is not None
        if of_params[2 * index]:
            diffs[2 * index] = convolution.filter_gradient(block.x, diff, weights[index].shape[2])
        if not (of_input or any(of_params[: 2 * index])):
            break
        bound = diff.largest * _gain(weights[index], 0)
        if not kept:
            out = tiles.empty((*block.unpooled_shape[:3], weights[0].shape[1]), torch.bfloat16, y.device)
            convolution.input_gradient(diff, block.filters, bound, out)
            return out.plain.permute(2, 3, 0, 1), diffs
        below = kept[-1]
        out = tiles.empty(below.unpooled_shape, _GRADIENTS, y.device, crossed=isinstance(below.x, Scaled))
        diffs[2 * index - 1] = convolution.input_gradient(diff, block.filters, bound, out, block.x.crossed, below.codes)
        diff = out
    return None, diffs
