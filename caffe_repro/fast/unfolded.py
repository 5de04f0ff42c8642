"""A convolution that is mostly weights, such as fc6 applied densely, as one matrix product."""

import math

import torch.nn.functional as F
from torch import Tensor

from caffe_repro.layers.convolution import Geometry

_FEWEST_WEIGHTS = 4_000_000  # more than any of VGG's own convolutions has


def suits(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> bool:
    """Convolution libraries first rearrange the weights, which here takes longer than the product."""
    if groups != 1 or geometry.dilation != (1, 1):
        return False
    if weight.numel() >= _FEWEST_WEIGHTS and not any(geometry.pad):
        return True
    patches = len(x) * math.prod(geometry.output_sides(x.shape[2:])) * (weight.numel() // len(weight))
    return x.is_cpu and patches <= weight.numel()


def unfolded_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    (height, width), (down, across), (rows, columns) = geometry.kernel, geometry.stride, geometry.pad
    if rows or columns:
        x = F.pad(x, (columns, columns, rows, rows))
    patches = x.unfold(2, height, down).unfold(3, width, across).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return F.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2)
