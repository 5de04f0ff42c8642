"""What the convolution kernels share: their layout, their scaling, and how they store a tile.

Tensors are indexed (row, column, image, channel), and a tile is many images at one pixel. So a tap is a shift of
the index, a tensor descriptor's zeros beyond the edge are the padding, and pooling is a maximum over four tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

IMAGES = 128  # per tile
_ALIGNMENT = 16  # bytes, of a descriptor's strides
_INTERPRETED_PROGRAMS = 3


class Scaled(NamedTuple):
    """A tensor whose true values are its own times a power of two."""

    plain: Tensor
    crossed: Tensor | None  # with its last two axes swapped: FP8 products need the summed axis innermost
    numbers: Tensor  # the power of two, and the largest true magnitude

    @property
    def largest(self) -> Tensor:
        return self.numbers[1]

    def crossed_only(self) -> "Scaled":
        """Lets go of the plain copy's memory."""
        return self._replace(plain=self.plain.new_empty(0))

    def descriptors(self, images: int, channels: int) -> tuple[TensorDescriptor, TensorDescriptor | None]:
        crossed = None if self.crossed is None else described(self.crossed, channels, images)
        return described(self.plain, images, channels), crossed


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, crossed: bool = False) -> Scaled:
    """In bf16 it is channels-last in memory, since torch's own operations come next."""
    height, width, count, channels = shape
    numbers = torch.zeros(2, device=device)
    if dtype == torch.bfloat16:
        plain = torch.empty(count, height, width, channels, dtype=dtype, device=device).permute(1, 2, 0, 3)
        return Scaled(plain, None, numbers)
    padded = (height, width, channels, triton.cdiv(count, _ALIGNMENT) * _ALIGNMENT)
    other = torch.empty(padded, dtype=dtype, device=device)[..., :count] if crossed else None
    return Scaled(torch.empty(shape, dtype=dtype, device=device), other, numbers)


def by_pixel(tensor: Tensor) -> Tensor:
    """Our order of axes, from torch's."""
    return tensor.permute(2, 3, 0, 1)


def described(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [1, 1, rows, columns])


def tile_side(channels: int, most: int = 128) -> int:
    return min(channels & -channels, most)


def tile_count(shape: tuple[int, ...], side: int) -> int:
    height, width, count, channels = shape
    return height * width * triton.cdiv(count, IMAGES) * (channels // side)


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROGRAMS
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def place_of(tile, width, count, channels, IMAGES: tl.constexpr, SIDE: tl.constexpr):
    """A tile's row, column, first image and first channel. Neighbours in this order share their inputs."""
    across, down = channels // SIDE, tl.cdiv(count, IMAGES)
    pixel = tile // (across * down)
    return pixel // width, pixel % width, tile // across % down * IMAGES, tile % across * SIDE


@triton.jit
def loaded(descriptor, row, column, first, second):
    tile = descriptor.load([row, column, first, second])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store(values, plain, crossed, row, column, image, channel):
    values = values.to(plain.dtype)
    plain.store([row, column, image, channel], values.reshape(1, 1, values.shape[0], values.shape[1]))
    if crossed is not None:
        crossed.store([row, column, channel, image], values.T.reshape(1, 1, values.shape[1], values.shape[0]))


@triton.jit
def choose_scale(bound, numbers, plain):
    """Records the power of two that fits every value up to `bound` in the type, and returns its reciprocal.

    A power of two does not change how a value rounds, so an image's result hardly depends on the rest of its batch.
    """
    if plain.dtype == tl.bfloat16:
        scale = 1.0
    else:
        # The types reach 448 and 57,344. What is left over covers the rounding of the operands.
        room: tl.constexpr = 256.0 if plain.dtype == tl.float8e4nv else 32768.0
        exponent = tl.abs(tl.load(bound) / room).to(tl.int32, bitcast=True) >> 23
        scale = (tl.minimum(exponent + 1, 255) << 23).to(tl.float32, bitcast=True)
    tl.store(numbers, scale)
    return 1.0 / scale


@triton.jit(do_not_specialize=["width", "count", "channels"])
def quantize_kernel(x, strides, plain, crossed, numbers, width, count, channels):
    IMAGES: tl.constexpr = plain.block_shape[2]
    SIDE: tl.constexpr = plain.block_shape[3]
    row, column, image, channel = place_of(tl.program_id(0), width, count, channels, IMAGES, SIDE)
    images, depths = (image + tl.arange(0, IMAGES)[:, None]).to(tl.int64), channel + tl.arange(0, SIDE)[None, :]
    places = row * strides[0] + column * strides[1] + images * strides[2] + depths * strides[3]
    values = tl.load(x + places, images < count, other=0).to(tl.float32)
    store(values * choose_scale(numbers + 1, numbers, plain), plain, crossed, row, column, image, channel)


def quantized(tensor: Tensor, dtype: torch.dtype, crossed: bool) -> Scaled:
    """From a batch or from filters, with torch's order of axes."""
    x = by_pixel(tensor.detach())
    out, side = empty(x.shape, dtype, x.device, crossed), tile_side(x.shape[3], most=64)
    out.largest.copy_(torch.linalg.vector_norm(x, torch.inf))
    launch = quantize_kernel[(tile_count(x.shape, side),)]
    launch(x, x.stride(), *out.descriptors(IMAGES, side), out.numbers, *x.shape[1:])
    return out
