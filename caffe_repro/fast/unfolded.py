"""A convolution that is mostly weights, such as fc6 applied densely, as one matrix product."""

import torch.nn.functional as F
from torch import Tensor

from caffe_repro.layers.convolution import Geometry

_FEWEST_WEIGHTS = 4_000_000  # more than any of VGG's own convolutions has


def suits(weight: Tensor, geometry: Geometry, groups: int) -> bool:
    """Convolution libraries first rearrange the weights, which here takes longer than the product."""
    return weight.numel() >= _FEWEST_WEIGHTS and groups == 1 and geometry.dilation == (1, 1) and not any(geometry.pad)


def unfolded_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    (height, width), (down, across) = geometry.kernel, geometry.stride
    patches = x.unfold(2, height, down).unfold(3, width, across).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return F.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2)
