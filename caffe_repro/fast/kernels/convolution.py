"""A 1x1 or 3x3 convolution's three products in FP8, each with the work that follows it done on its tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from caffe_repro.data.augment import Crops
from caffe_repro.fast.kernels import pixels
from caffe_repro.fast.kernels.epilogue import load_codes, store_codes
from caffe_repro.fast.kernels.pixels import patches
from caffe_repro.fast.kernels.tiles import (
    IMAGES,
    Scaled,
    choose_scale,
    described,
    loaded,
    place_of,
    processors,
    store,
    tile_count,
    tile_side,
)

_SIZES = ["tiles", "height", "width", "count", "depth"]  # one compiled kernel serves every size
_FILTER_GRADIENT_WAVES = 4


@triton.jit
def _product(x, filters, row, column, image, channel, depth, TAPS: tl.constexpr, DIRECTION: tl.constexpr):
    """One tile of the convolution, or with a DIRECTION of -1, of its transpose."""
    IMAGES: tl.constexpr = x.block_shape[2]
    SIDE: tl.constexpr = filters.block_shape[2]
    STEP: tl.constexpr = x.block_shape[3]
    total = tl.zeros((IMAGES, SIDE), tl.float32)
    for step in range(depth // STEP * TAPS * TAPS):
        down, across, start = step // TAPS % TAPS, step % TAPS, step // (TAPS * TAPS) * STEP
        values = loaded(
            x, row + (down - TAPS // 2) * DIRECTION, column + (across - TAPS // 2) * DIRECTION, image, start
        )
        total = tl.dot(values, loaded(filters, down, across, channel, start).T, total)
    return total


@triton.jit
def _activated(x, filters, factor, bias, place, sizes, depth, TAPS: tl.constexpr, IMAGES: tl.constexpr):
    row, column, image, channel = place
    height, width, count = sizes
    if depth is None:
        total = tl.dot(
            patches(x, row, column, image, height, width, count, IMAGES), loaded(filters, 0, 0, channel, 0).T
        )
    else:
        total = _product(x, filters, row, column, image, channel, depth, TAPS, 1)
    total = total * factor + tl.load(bias + channel + tl.arange(0, total.shape[1]))[None, :]
    exists = (image + tl.arange(0, IMAGES)[:, None] < count) & (row < height) & (column < width)
    return tl.where((total <= 0) | ~exists, 0.0, total)  # written so that a NaN stays


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(
    x, filters, factor, bias, bound, plain, crossed, numbers, codes,
    tiles, height, width, count, channels, depth, TAPS: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    IMAGES: tl.constexpr = plain.block_shape[2]
    SIDE: tl.constexpr = plain.block_shape[3]
    gain, shrink, sizes = tl.load(factor), choose_scale(bound, numbers, plain), (height, width, count)
    rows, columns = tl.cdiv(height, 1 + POOL), tl.cdiv(width, 1 + POOL)
    largest = tl.zeros((IMAGES,), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=not POOL and depth is not None):
        row, column, image, channel = place_of(tile, columns, count, channels, IMAGES, SIDE)
        if POOL:
            # Positive floats sort as their bits do. The last two hold the corner, so that the first of equals wins.
            best = tl.zeros((IMAGES, SIDE), tl.int32)
            for corner in range(4):
                place = (2 * row + corner // 2, 2 * column + corner % 2, image, channel)
                bits = _activated(x, filters, gain, bias, place, sizes, depth, TAPS, IMAGES).to(tl.int32, bitcast=True)
                best = tl.maximum(best, bits & 0x7FFFFFFC | (3 - corner))
            y = (best & 0x7FFFFFFC).to(tl.float32, bitcast=True)
            if codes is not None:
                images = (image + tl.arange(0, IMAGES)[:, None]).to(tl.int64)
                pixel = (images * rows + row) * columns + column
                store_codes(codes, 3 - (best & 3), pixel, channel, channels, images < count)
        else:
            y = _activated(x, filters, gain, bias, (row, column, image, channel), sizes, depth, TAPS, IMAGES)
        largest = tl.maximum(largest, tl.max(y, 1))
        store(y * shrink, plain, crossed, row, column, image, channel)
    tl.atomic_max(numbers + 1, tl.max(largest), sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def input_gradient_kernel(
    diff, filters, factor, signs, codes, bound, plain, crossed, numbers, sums,
    tiles, height, width, count, channels, depth, TAPS: tl.constexpr,
):  # fmt: skip
    IMAGES: tl.constexpr = plain.block_shape[2]
    SIDE: tl.constexpr = plain.block_shape[3]
    gain, shrink = tl.load(factor), choose_scale(bound, numbers, plain)
    largest = tl.zeros((IMAGES,), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=codes is None):
        row, column, image, channel = place_of(tile, width, count, channels, IMAGES, SIDE)
        total = _product(diff, filters, row, column, image, channel, depth, TAPS, -1) * gain
        if signs is not None:
            total = tl.where(loaded(signs, row, column, channel, image).T.to(tl.uint8, bitcast=True) != 0, total, 0.0)
            tl.store(sums + tile * SIDE + tl.arange(0, SIDE), tl.sum(total, 0))
        largest = tl.maximum(largest, tl.max(tl.abs(total), 1))
        total *= shrink
        if codes is None:
            store(total, plain, crossed, row, column, image, channel)
        else:
            images = (image + tl.arange(0, IMAGES)[:, None]).to(tl.int64)
            pixel = (images * height + row) * width + column
            code = load_codes(codes, pixel, channel, channels, images < count, SIDE)
            for corner in range(4):
                routed = tl.where(code == corner, total, 0.0)
                store(routed, plain, crossed, 2 * row + corner // 2, 2 * column + corner % 2, image, channel)
    tl.atomic_max(numbers + 1, tl.max(largest), sem="relaxed")


@triton.jit(do_not_specialize=["steps", "width", "count"])
def filter_gradient_kernel(x, diff, sums, steps, width, count, outputs, inputs, TAPS: tl.constexpr):
    OUTPUTS: tl.constexpr = diff.block_shape[2]
    INPUTS: tl.constexpr = x.block_shape[2]
    IMAGES: tl.constexpr = x.block_shape[3]
    down, across, output, channel = place_of(tl.program_id(0), TAPS, outputs, inputs, OUTPUTS, INPUTS)
    total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for step in range(tl.program_id(1), steps, tl.num_programs(1)):
        row, column, image, _ = place_of(step, width, count, 1, IMAGES, 1)
        values = loaded(x, row + down - TAPS // 2, column + across - TAPS // 2, channel, image)
        # Hopper's FP8 accumulators are narrower than float32, and would stop counting in a sum of millions.
        total = tl.dot(loaded(diff, row, column, output, image), values.T, total, max_num_imprecise_acc=IMAGES)
    first = ((tl.program_id(1) * TAPS + down) * TAPS + across).to(tl.int64) * outputs + output
    tl.store(sums + (first + tl.arange(0, OUTPUTS)[:, None]) * inputs + channel + tl.arange(0, INPUTS)[None, :], total)


def _persistent(tiles: int, side: int, device: torch.device) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the settings: narrow tiles leave room for two programs on a processor."""
    is_narrow = side < 128
    return (min(tiles, processors(device) * (1 + is_narrow)),), {"num_warps": 4 if is_narrow else 8, "num_stages": 3}


def forward(
    x: Scaled | Tensor | Crops,
    filters: Scaled | Tensor,
    bias: Tensor,
    bound: Tensor,
    out: Scaled,
    codes: Tensor | None,
    pool: bool,
) -> None:
    """Convolution, bias, ReLU and pooling into `out`, none of whose values may pass `bound`."""
    count, channels = out.plain.shape[2:]
    if isinstance(x, Scaled) and isinstance(filters, Scaled):
        (height, width, _, depth), taps = x.plain.shape, len(filters.plain)
        side, step = tile_side(channels, most=128 if pool else 256), tile_side(depth)
        operands = described(x.plain, IMAGES, step), described(filters.plain, side, step)
        factor = x.numbers[0] * filters.numbers[0]
    else:
        assert not isinstance(x, Scaled)
        assert not isinstance(filters, Scaled)
        (height, width), depth, taps, side = x.shape[2:], None, 3, tile_side(channels, most=64)
        operands = pixels.source_of(x), described(pixels.as_rows(filters)[None, None], side, pixels.PATCH)
        factor = bound.new_ones(())
    tiles = tile_count(out.plain.shape, side)
    grid, settings = _persistent(tiles, side, bound.device)
    if depth is None:
        settings["num_warps"] = pixels.WARPS
    forward_kernel[grid](
        *(*operands, factor, bias, bound, *out.descriptors(IMAGES, side), out.numbers, codes),
        *(tiles, height, width, count, channels, depth, taps, pool),
        **settings,
    )


def input_gradient(
    diff: Scaled, filters: Scaled, bound: Tensor, out: Scaled, signs: Tensor | None = None, codes: Tensor | None = None
) -> Tensor | None:
    """Into `out`. It goes on through the block below, given that one's crossed output and its pooling's codes.

    Then the result is the gradient of that block's bias.
    """
    assert filters.crossed is not None
    (height, width, count, depth), channels = diff.plain.shape, out.plain.shape[3]
    side, step = tile_side(channels), tile_side(depth)
    tiles = tile_count((height, width, count, channels), side)
    sums = None if signs is None else bound.new_empty(tiles * side // channels, channels)
    grid, settings = _persistent(tiles, side, bound.device)
    input_gradient_kernel[grid](
        described(diff.plain, IMAGES, step),
        described(filters.crossed, side, step),
        diff.numbers[0] * filters.numbers[0],
        None if signs is None else described(signs, side, IMAGES),
        *(codes, bound, *out.descriptors(IMAGES, side), out.numbers, sums),
        *(tiles, height, width, count, channels, depth, len(filters.crossed)),
        **settings,
    )
    return None if sums is None else sums.sum(0)


def filter_gradient(x: Scaled, diff: Scaled, taps: int) -> Tensor:
    """Partial sums are added up afterwards. Unlike atomic adds, that gives the same result on every run."""
    assert x.crossed is not None
    assert diff.crossed is not None
    (height, width, inputs, count), outputs = x.crossed.shape, diff.crossed.shape[2]
    across, down, steps = tile_side(inputs), tile_side(outputs), height * width * triton.cdiv(count, IMAGES)
    tiles = taps**2 * (inputs // across) * (outputs // down)
    parts = min(steps, max(1, _FILTER_GRADIENT_WAVES * processors(x.numbers.device) // tiles))
    sums = x.numbers.new_empty(parts, taps, taps, outputs, inputs)
    operands = described(x.crossed, across, IMAGES), described(diff.crossed, down, IMAGES)
    warps = 8 if down == 128 else 4
    filter_gradient_kernel[tiles, parts](*operands, sums, steps, width, count, outputs, inputs, taps, num_warps=warps)
    return sums.sum(0).permute(2, 3, 0, 1).contiguous().mul_(x.numbers[0] * diff.numbers[0])
