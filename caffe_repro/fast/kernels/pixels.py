"""A net's first convolution has too few channels for tiles. Its 3x3 patches are gathered from the pixels instead."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from caffe_repro.data.augment import Crops
from caffe_repro.fast.kernels.tiles import IMAGES, described, loaded, place_of, processors, tile_count, tile_side

PATCH = 32  # up to 27 values, then zeros, then a 1, whose weight's gradient is the bias's
_PATCH = tl.constexpr(PATCH)
WARPS = 8  # with fewer, a patch's addresses do not fit in the registers
_PROGRAMS_PER_PROCESSOR = 2


def source_of(x: Tensor | Crops) -> tuple[Any, ...]:
    """The argument from which `patches` reads a batch."""
    if isinstance(x, Tensor):
        return x.detach(), x.permute(0, 2, 3, 1).stride(), tl.constexpr(x.shape[1]), None, None, None
    return x.pixels, x.pixels.stride(), tl.constexpr(x.shape[1]), x.means, x.flips, x.scale


def as_rows(weight: Tensor) -> Tensor:
    """Each filter in the order of a patch."""
    rows = weight.detach().permute(0, 2, 3, 1).flatten(1)
    return F.pad(rows, (0, PATCH - rows.shape[1])).to(torch.bfloat16)


@triton.jit
def patches(source, row, column, image, height, width, count, IMAGES: tl.constexpr):
    """One row for each image. Given bytes, it also subtracts the mean, scales and mirrors."""
    C: tl.constexpr = source[2]
    strides = source[1]
    images, place = image + tl.arange(0, IMAGES)[:, None], tl.arange(0, _PATCH)[None, :]
    rows, columns, channels = row + place // (3 * C) - 1, column + place // C % 3 - 1, place % C
    exists = images < count
    inside = exists & (place < 9 * C) & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    if source[4] is not None:
        columns = tl.where(tl.load(source[4] + images, exists, other=0), width - 1 - columns, columns)
    within = (images - image) * strides[0] + rows * strides[1] + columns * strides[2] + channels * strides[3]
    values = tl.load(source[0] + tl.cast(image, tl.int64) * strides[0] + within, inside, other=0).to(tl.float32)
    if source[3] is not None:
        values = (values - tl.load(source[3] + images * C + channels, inside, other=0)) * source[5]
    return tl.where(place == _PATCH - 1, 1.0, values).to(tl.bfloat16)


@triton.jit(do_not_specialize=["tiles", "height", "width", "count"])
def pixel_gradient_kernel(source, diff, signs, sums, tiles, height, width, count):
    IMAGES: tl.constexpr = diff.block_shape[2]
    SIDE: tl.constexpr = diff.block_shape[3]
    channel = tl.program_id(1) * SIDE
    total = tl.zeros((SIDE, _PATCH), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, column, image, _ = place_of(tile, width, count, SIDE, IMAGES, SIDE)
        gradient = loaded(diff, row, column, image, channel).to(tl.float32)
        if signs is not None:
            gradient = tl.where(loaded(signs, row, column, image, channel).to(tl.float32) > 0, gradient, 0.0)
        gathered = patches(source, row, column, image, height, width, count, IMAGES)
        total = tl.dot(gradient.to(tl.bfloat16).T, gathered, total)
    first = tl.program_id(0) * tl.num_programs(1) * SIDE + channel
    tl.store(sums + (first + tl.arange(0, SIDE)[:, None]) * _PATCH + tl.arange(0, _PATCH)[None, :], total)


def gradients(x: Tensor | Crops, diff: Tensor, signs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Of the weight and the bias. `diff` counts only where `signs` is positive; both are indexed by pixel."""
    height, width, count, outputs = diff.shape
    side, tiles, channels = tile_side(outputs, most=64), tile_count(diff.shape, outputs), x.shape[1]
    programs = min(tiles, processors(diff.device) * _PROGRAMS_PER_PROCESSOR)
    sums = torch.empty(programs, outputs, PATCH, device=diff.device)
    operands = (None if tensor is None else described(tensor, IMAGES, side) for tensor in (diff, signs))
    pixel_gradient_kernel[programs, outputs // side](
        source_of(x), *operands, sums, tiles, height, width, count, num_warps=WARPS
    )
    rows = sums.sum(0)
    return rows[:, : 9 * channels].unflatten(1, (3, 3, channels)).permute(0, 3, 1, 2).contiguous(), rows[:, -1]
