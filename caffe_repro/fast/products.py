"""Layers that are mostly weights, such as fc6, as one matrix product that reads the weights once and in place."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_repro.layers.convolution import Geometry
from caffe_repro.proto.schema import Shape

_FEWEST_WEIGHTS = 4_000_000  # more than any of VGG's own convolutions has
_FEWEST_WEIGHTS_TO_TURN, _MOST_ROWS_TO_TURN = 2**16, 128
_FEWEST_WEIGHTS_TO_SHARE = 2**20


def gains_by_turning(weight: Shape) -> bool:
    return math.prod(weight) >= _FEWEST_WEIGHTS_TO_TURN


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As F.linear, which on a CPU takes two or three times as long as it need for a few rows."""
    if rows.ndim > 2:
        return affine(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    count, outputs = len(rows), len(weight)
    if not (rows.is_cpu and 0 < count <= _MOST_ROWS_TO_TURN):
        return F.linear(rows, weight, bias)
    if count > 1:
        return (weight @ rows.t() if bias is None else torch.addmm(bias[:, None], weight, rows.t())).t()
    if weight.numel() < _FEWEST_WEIGHTS_TO_SHARE:
        return F.linear(rows, weight, bias)
    parts = math.gcd(outputs, torch.get_num_threads())  # a product with a vector gets only one thread
    row = torch.bmm(rows.expand(parts, 1, -1), weight.reshape(parts, outputs // parts, -1).mT).view(1, outputs)
    return row if bias is None else row + bias


def suits(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> bool:
    """Convolution libraries first rearrange the weights, which here takes longer than the product."""
    if groups != 1 or geometry.dilation != (1, 1):
        return False
    if weight.numel() >= _FEWEST_WEIGHTS and not any(geometry.pad):
        return True
    patches = len(x) * math.prod(geometry.output_sides(x.shape[2:])) * (weight.numel() // len(weight))
    return x.is_cpu and patches <= weight.numel() and gains_by_turning(weight.shape)


def unfolded_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    (height, width), (down, across), (rows, columns) = geometry.kernel, geometry.stride, geometry.pad
    if rows or columns:
        x = torch.constant_pad_nd(x, (columns, columns, rows, rows))
    patches = x.unfold(2, height, down).unfold(3, width, across).permute(0, 2, 3, 1, 4, 5)
    return affine(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
