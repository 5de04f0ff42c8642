"""The memory-bound work around a convolution, in one pass where stock operations make two or three.

Tensors are channels-last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNELS = 64  # per program: 128 bytes of bf16, one cache line
PIXELS = 64


@triton.jit
def _tile(total, C: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """A program's pixels as a column, its channels as a row, and which of the pixels exist."""
    program = tl.program_id(0)
    pixel = (program // (C // CHANNELS)).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    return pixel, program % (C // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :], pixel < total


@triton.jit
def _corner(pixel, height, width, corner: tl.constexpr):
    """The pixel at one corner of a pooled pixel's window, and whether it is inside the image."""
    rows, columns = (height + 1) // 2, (width + 1) // 2
    row, column = pixel // columns % rows * 2 + corner // 2, pixel % columns * 2 + corner % 2
    return (pixel // (columns * rows) * height + row) * width + column, (row < height) & (column < width)


@triton.jit
def _store_sums(sums, values, channel, C: tl.constexpr, CHANNELS: tl.constexpr):
    """One row of sums per tile of pixels. Unlike atomic adds, that gives the same bias gradient on every run."""
    row = (tl.program_id(0) // (C // CHANNELS)).to(tl.int64)
    tl.store(sums + row * C + channel, tl.sum(values.to(tl.float32), 0)[None, :])


@triton.jit
def store_codes(codes, code, pixel, channel, channels, exists):
    """Four corners to a byte. `pixel` is a column, and `channel` the tile's first."""
    SIDE: tl.constexpr = code.shape[1]
    packed = tl.sum(tl.reshape(code << (tl.arange(0, SIDE)[None, :] % 4 * 2), (code.shape[0], SIDE // 4, 4)), 2)
    places = pixel * (channels // 4) + channel // 4 + tl.arange(0, SIDE // 4)[None, :]
    tl.store(codes + places, packed.to(tl.uint8), exists)


@triton.jit
def load_codes(codes, pixel, channel, channels, exists, SIDE: tl.constexpr):
    places = pixel * (channels // 4) + channel // 4 + tl.arange(0, SIDE // 4)[None, :]
    packed = tl.load(codes + places, exists, other=0).to(tl.int32)
    return tl.reshape(packed[:, :, None] >> (tl.arange(0, 4) * 2)[None, None, :], (packed.shape[0], SIDE)) & 3


@triton.jit
def pool_kernel(y, pooled, codes, total, height, width, C: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    pixel, channel, exists = _tile(total, C, PIXELS, CHANNELS)
    best = tl.zeros((PIXELS, CHANNELS), tl.float32)  # after a ReLU nothing is lower
    code = tl.zeros((PIXELS, CHANNELS), tl.int32)
    for corner in tl.static_range(4):
        source, inside = _corner(pixel, height, width, corner)
        value = tl.load(y + source * C + channel, exists & inside, other=0).to(tl.float32)
        wins = (value > best) | (value != value)  # the first of equals, as in Caffe; NaN shows
        best, code = tl.where(wins, value, best), tl.where(wins, corner, code)
    tl.store(pooled + pixel * C + channel, best.to(pooled.dtype.element_ty), exists)
    store_codes(codes, code, pixel, tl.program_id(0) % (C // CHANNELS) * CHANNELS, C, exists)


@triton.jit
def unpool_kernel(
    diff, pooled, codes, out, sums, total, height, width, C: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    pixel, channel, exists = _tile(total, C, PIXELS, CHANNELS)
    is_active = tl.load(pooled + pixel * C + channel, exists, other=0) > 0
    value = tl.where(is_active, tl.load(diff + pixel * C + channel, exists, other=0).to(tl.float32), 0.0)
    code = load_codes(codes, pixel, tl.program_id(0) % (C // CHANNELS) * CHANNELS, C, exists, CHANNELS)
    for corner in tl.static_range(4):
        target, inside = _corner(pixel, height, width, corner)
        routed = tl.where(code == corner, value, 0.0).to(out.dtype.element_ty)
        tl.store(out + target * C + channel, routed, exists & inside)
    _store_sums(sums, value, channel, C, CHANNELS)


@triton.jit
def mask_kernel(diff, y, out, sums, total, C: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    pixel, channel, exists = _tile(total, C, PIXELS, CHANNELS)
    is_active = tl.load(y + pixel * C + channel, exists, other=0) > 0
    value = tl.where(is_active, tl.load(diff + pixel * C + channel, exists, other=0).to(tl.float32), 0.0)
    tl.store(out + pixel * C + channel, value.to(out.dtype.element_ty), exists)
    _store_sums(sums, value, channel, C, CHANNELS)


def suits(y: Tensor) -> bool:
    return y.shape[1] % CHANNELS == 0 and y.dtype != torch.float64


def codes_for(pooled: Tensor) -> Tensor:
    return pooled.new_empty(pooled.numel() // 4, dtype=torch.uint8)


def pool(y: Tensor) -> tuple[Tensor, Tensor]:
    """The 2x2 maxima of a ReLU's output, rounding up, and where each one was, in 2 bits."""
    count, channels, height, width = y.shape
    pooled = _like(y, (count, channels, (height + 1) // 2, (width + 1) // 2))
    codes = codes_for(pooled)
    pool_kernel[_grid(pooled)](y, pooled, codes, _pixels(pooled), height, width, channels, PIXELS, CHANNELS)
    return pooled, codes


def unpool(diff: Tensor, pooled: Tensor, codes: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The gradient before the pooling and the ReLU, and its sum for each channel."""
    out, sums = _like(diff, shape), _sums_for(pooled)
    unpool_kernel[_grid(pooled)](
        diff, pooled, codes, out, sums, _pixels(pooled), *shape[2:], shape[1], PIXELS, CHANNELS
    )
    return out, sums.sum(0)


def masked(diff: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient before the ReLU, and its sum for each channel."""
    out, sums = _like(diff, y.shape), _sums_for(y)
    mask_kernel[_grid(y)](diff, y, out, sums, _pixels(y), y.shape[1], PIXELS, CHANNELS)
    return out, sums.sum(0)


def _pixels(tensor: Tensor) -> int:
    return tensor.numel() // tensor.shape[1]


def _grid(tensor: Tensor) -> tuple[int]:
    return (triton.cdiv(_pixels(tensor), PIXELS) * (tensor.shape[1] // CHANNELS),)


def _sums_for(tensor: Tensor) -> Tensor:
    return tensor.new_empty(triton.cdiv(_pixels(tensor), PIXELS), tensor.shape[1], dtype=torch.float32)


def _like(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=torch.channels_last)
