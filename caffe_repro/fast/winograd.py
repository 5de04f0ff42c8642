"""3x3 convolution on the CPU with a quarter of the multiplications, as batched matrix products.

Winograd's F(4x4, 3x3) cuts an image into overlapping 6x6 tiles, each of which gives 4x4 outputs. In a
transformed space each of a tile's 36 points needs only a product over channels. Work goes block by block,
so that the transformed tiles, which are larger than the image, stay in cache.

A dilation of d never mixes the d x d interleaved grids of pixels, so each of them is convolved as an image of its own.
"""

import math
import threading
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_repro.layers.convolution import Geometry

_STEP, _SIDE = 4, 6  # between tiles, and of a tile
_POINTS = (0, 1, -1, 0.5, -2)  # and infinity. These round less than the usual 0, 1, -1, 2, -2.
_BIAS_POINT = _SIDE + 1  # (1, 1), which adds to every output of its tile alike

# Below these, the transforms cost more than they save.
_FEWEST_CHANNELS, _SHORTEST_SIDE, _FEWEST_PIXELS = 64, 7, 14 * 14
_FEWEST_MULTIPLICATIONS, _FEWEST_MULTIPLICATIONS_PER_GRID = 5e7, 8e6
_LEAST_FULL_TILES = 0.5  # the share of their outputs that lie inside the image

_BLOCK_FLOATS_PER_THREAD = 2**19
_TILES_TO_OUTWEIGH_FILTERS = 384  # in a block; with fewer, reading the filters takes longer than using them


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Toom-Cook multiplication, transposed: evaluate two polynomials, multiply their values, and interpolate.
with torch.inference_mode(False):
    _OF_DATA, _OF_FILTER, _TO_OUTPUT = (
        torch.from_numpy(np.ascontiguousarray(matrix, np.float32))
        for matrix in (np.linalg.inv(_evaluation(_SIDE)).T, np.kron(*[_evaluation(3)] * 2), _evaluation(_STEP).T)
    )


class _Scratch(threading.local):
    """Three buffers that outlive a call. Fresh memory would cost a page fault for every thousand values."""

    def __init__(self) -> None:
        self._buffers = [np.empty(0, np.float32)] * 3

    def __call__(self, slot: int, *shape: int) -> Tensor:
        count = math.prod(shape)
        if len(self._buffers[slot]) < count:
            self._buffers[slot] = np.empty(count, np.float32)
        return torch.from_numpy(self._buffers[slot][:count].reshape(shape))


_scratch = _Scratch()


def _empty(*shape: int) -> Tensor:
    """From numpy, which asks the system for huge pages where torch does not."""
    return torch.from_numpy(np.empty(shape, np.float32))


def suits(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    dilation, sides = geometry.dilation[0], geometry.output_sides(x.shape[2:])
    span, multiplications = _STEP * dilation, math.prod(sides) * weight.numel()
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and (geometry.kernel, geometry.stride, geometry.dilation) == ((3, 3), (1, 1), (dilation, dilation))
        and geometry.pad in ((0, 0), geometry.dilation)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and min(sides) >= _SHORTEST_SIDE
        and len(x) * math.prod(sides) >= _FEWEST_PIXELS
        and len(x) * multiplications >= _FEWEST_MULTIPLICATIONS
        and multiplications / dilation**2 >= _FEWEST_MULTIPLICATIONS_PER_GRID
        and math.prod(side / (math.ceil(side / span) * span) for side in sides) >= _LEAST_FULL_TILES
        and torch.backends.mkl.is_available()  # other libraries have not been timed on these thin products
    )


class FilterCache:
    """A layer's transformed filters, kept until its weights change.

    An edit through `.data` or numpy leaves no trace in a tensor's version. So a change is noticed by
    a random projection of the weights, which costs one read of them.
    """

    def __init__(self) -> None:
        self._probe = self._projection = torch.empty(0)
        self._filters: dict[bool, Tensor] = {}

    def of(self, weight: Tensor, backward: bool = False) -> Tensor:
        """As (points, inputs, outputs). `backward` gives the filters that carry a gradient to the input."""
        rows = weight.detach().flatten(1)
        if len(self._probe) != rows.shape[1]:
            self._probe = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, rows.shape[1]).astype(np.float32))
        if not torch.equal(projection := rows @ self._probe, self._projection):
            self._projection, self._filters = projection, {}
        if backward not in self._filters:
            # Reversing the taps turns a filter by half a circle.
            taps = weight.detach().permute(2, 3, 0, 1).reshape(9, -1)
            filters = _empty(_SIDE**2, *weight.shape[:2])
            torch.mm(_OF_FILTER.flip(1) if backward else _OF_FILTER, taps, out=filters.flatten(1))
            self._filters[backward] = filters if backward else filters.transpose(1, 2)
        return self._filters[backward]


def convolve(
    x: Tensor,
    filters: Tensor,
    pad: int,
    dilation: int,
    bias: Tensor | None = None,
    relu: bool = False,
    pool: bool = False,
) -> Tensor:
    """`pad` is 0, 1 or 2 times the dilation. `pool` takes 2x2 maxima, and needs even outputs and no dilation."""
    if dilation > 1:
        y = _interleaved(convolve(_grids(x, dilation), filters, pad // dilation, 1, bias, relu), dilation)
        return y[:, :, : x.shape[2] + 2 * (pad - dilation), : x.shape[3] + 2 * (pad - dilation)]
    # Where a patch is all zeros, so is Caffe's sum. A tile's rounding there would pass a ReLU, and let a gradient in.
    if (bias is not None and bias.all()) or not _blank_pixels(x[:, :, ::2, ::2]).any():
        return _convolve(x, filters, pad, bias, relu, pool)
    is_blank = F.max_pool2d(F.pad((~_blank_pixels(x)).float(), [pad] * 4), 3, 1) == 0
    y = _convolve(x, filters, pad, bias, relu=False, pool=False)
    y = torch.where(is_blank, 0 if bias is None else bias[:, None, None], y)
    y = y.relu_() if relu else y
    return F.max_pool2d(y, 2) if pool else y


def _grids(x: Tensor, dilation: int) -> Tensor:
    """Each image as dilation x dilation smaller ones, filled out with zeros to one size."""
    if dilation == 1:
        return x
    if any(missing := (0, -x.shape[3] % dilation, 0, -x.shape[2] % dilation)):
        x = F.pad(x, missing)
    grids = x.unflatten(3, (-1, dilation)).unflatten(2, (-1, dilation)).permute(0, 3, 5, 2, 4, 1)
    return grids.flatten(0, 2).permute(0, 3, 1, 2)


def _interleaved(grids: Tensor, dilation: int) -> Tensor:
    pixels = grids.unflatten(0, (-1, dilation, dilation)).permute(0, 4, 1, 5, 2, 3)
    return pixels.contiguous().flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _blank_pixels(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True) == 0


def _convolve(x: Tensor, filters: Tensor, pad: int, bias: Tensor | None, relu: bool, pool: bool) -> Tensor:
    x = x.permute(0, 2, 3, 1)
    count, height, width = len(x), x.shape[1] + 2 * pad - 2, x.shape[2] + 2 * pad - 2
    rows, columns, channels = math.ceil(height / _STEP), math.ceil(width / _STEP), filters.shape[2]
    shrink = 2 if pool else 1
    side = _STEP // shrink
    y = _empty(count, rows, side, columns, side, channels)
    for images, strip in _blocks(count, rows, columns, max(filters.shape[1:])):
        tiles = _transformed_tiles(x[images], strip, columns, pad)
        products = torch.bmm(tiles, filters, out=_scratch(0, *tiles.shape[:2], channels))
        if bias is not None:
            products[_BIAS_POINT] += bias
        tiles = _on_both_axes(_TO_OUTPUT, products, 0)
        if pool:
            tiles = torch.maximum(tiles[0::2], tiles[1::2], out=_scratch(1, side, *tiles.shape[1:]))
            tiles = torch.maximum(tiles[:, 0::2], tiles[:, 1::2], out=_scratch(0, side, side, tiles.shape[2]))
        target = y[images, strip.start : strip.stop]
        tiles = tiles.view(side, side, len(target), len(strip), columns, channels).permute(2, 3, 1, 4, 0, 5)
        if relu:
            torch.clamp_min(tiles, 0, out=target)
        else:
            target.copy_(tiles)
    whole_tiles = y.view(count, rows * side, columns * side, channels)
    return whole_tiles[:, : height // shrink, : width // shrink].permute(0, 3, 1, 2)


def filter_gradient(x: Tensor, diff: Tensor, pad: int, dilation: int) -> Tensor:
    """The transpose of `convolve` in its weights."""
    x, diff = (_grids(images, dilation).permute(0, 2, 3, 1) for images in (x, diff))
    inputs, outputs = x.shape[3], diff.shape[3]
    rows, columns = (math.ceil(side / _STEP) for side in diff.shape[1:3])
    sums = _empty(_SIDE**2, outputs, inputs)
    for number, (images, strip) in enumerate(_blocks(len(x), rows, columns, max(inputs, outputs))):
        tiles = _padded(diff[images], strip, columns).unflatten(2, (-1, _STEP)).unflatten(1, (-1, _STEP))
        tiles = _on_both_axes(_TO_OUTPUT.t(), _gathered(tiles.permute(4, 2, 0, 1, 3, 5), 2), 2)
        of_data = _transformed_tiles(x[images], strip, columns, pad // dilation)
        sums.baddbmm_(tiles.view(_SIDE**2, -1, outputs).transpose(1, 2), of_data, beta=min(number, 1))
    return (_OF_FILTER.t() @ sums.flatten(1)).view(3, 3, outputs, inputs).permute(2, 3, 0, 1).contiguous()


def _blocks(count: int, rows: int, columns: int, channels: int) -> Iterator[tuple[slice, range]]:
    """Some whole images, or a strip of one image's tile rows. From here on, tensors are NHWC."""
    in_cache = _BLOCK_FLOATS_PER_THREAD * torch.get_num_threads() // (_SIDE**2 * channels)
    block_rows = math.ceil(max(in_cache, min(_TILES_TO_OUTWEIGH_FILTERS, channels)) / columns)
    images, strips = max(1, block_rows // rows), math.ceil(rows / block_rows)
    for first in range(0, count, images):
        for strip in range(strips):
            yield slice(first, first + images), range(rows * strip // strips, rows * (strip + 1) // strips)


def _padded(x: Tensor, strip: range, columns: int, pad: int = 0, overlap: int = 0) -> Tensor:
    """The pixels of the strip's tiles, with zeros where those reach outside the image."""
    count, height, width, channels = x.shape
    top, bottom = strip.start * _STEP - pad, strip.stop * _STEP + overlap - pad
    padded = _scratch(0, count, bottom - top, columns * _STEP + overlap, channels)
    first, last = max(top, 0) - top, min(bottom, height) - top
    padded[:, first:last, pad : pad + width] = x[:, first + top : last + top]
    for margin in (padded[:, :first], padded[:, last:], padded[:, :, :pad], padded[:, :, pad + width :]):
        margin.zero_()
    return padded


def _transformed_tiles(x: Tensor, strip: range, columns: int, pad: int) -> Tensor:
    """As (points, tiles, channels), in scratch slot 1."""
    padded = _padded(x, strip, columns, pad, overlap=_SIDE - _STEP)
    # Rows first, while they are long and overlap without a copy.
    overlapping = padded.flatten(2).unfold(1, _SIDE, _STEP).transpose(2, 3)
    bands = _scratch(1, *overlapping.shape)
    for image, transformed in zip(overlapping, bands, strict=True):
        torch.bmm(_OF_DATA.expand(len(image), -1, -1), image, out=transformed)
    tiles = bands.view(-1, _SIDE, *padded.shape[2:]).unfold(2, _SIDE, _STEP).permute(1, 4, 0, 2, 3)
    return _each(_OF_DATA, _gathered(tiles, 0).flatten(2), 1).view(_SIDE**2, -1, x.shape[3])


def _gathered(view: Tensor, slot: int) -> Tensor:
    return _scratch(slot, *view.shape).copy_(view)


def _on_both_axes(matrix: Tensor, tiles: Tensor, slot: int) -> Tensor:
    """Multiplies along the tiles' two leading axes, and gives (second, first, the rest). It passes through slot 1."""
    side = matrix.shape[1]
    return _each(matrix, _each(matrix, tiles.view(side, side, -1), 1).transpose(0, 1), slot)


def _each(matrix: Tensor, batch: Tensor, slot: int) -> Tensor:
    """Always as a batch: threads share one thin product badly."""
    result = _scratch(slot, len(batch), len(matrix), batch.shape[2])
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch, out=result)
