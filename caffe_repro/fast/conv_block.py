"""Convolution, bias, ReLU and 2x2 max pooling as one operation, forward and backward."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from caffe_repro.fast import unfolded, winograd
from caffe_repro.layers.convolution import Geometry

_POOL = ((2, 2), (2, 2), (0, 0), (1, 1), True)  # kernel, stride, padding, dilation, and rounding up


@dataclass(frozen=True)
class ConvBlock:
    """Chooses, for each call, the fastest way that its tensors allow."""

    geometry: Geometry
    groups: int
    relu: bool
    pool: bool  # only after a ReLU
    filters: winograd.FilterCache = field(default_factory=winograd.FilterCache)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if unfolded.suits(weight, self.geometry, self.groups):
            y = unfolded.unfolded_convolution(x, weight, bias, self.geometry)
            return self._pooled(y.relu() if self.relu else y)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
            return _Differentiable.apply(x, weight, bias, self)
        if self.pool and self.uses_winograd(x, weight) and not (x.shape[2] % 2 or x.shape[3] % 2):
            return winograd.convolve(x, self.filters.of(weight), bias, relu=True, pool=True)
        return self._pooled(self.activated(x, weight, bias))

    def uses_winograd(self, x: Tensor, weight: Tensor) -> bool:
        geometry = self.geometry
        is_plain = geometry.stride == geometry.pad == geometry.dilation == (1, 1) and self.groups == 1
        return is_plain and winograd.suits(x, weight)

    def activated(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Everything but the pooling."""
        if self.uses_winograd(x, weight):
            return winograd.convolve(x, self.filters.of(weight), bias, self.relu)
        x, weight = _channels_last(x), _channels_last(weight)
        # cuDNN's fused kernels are made for tensor cores, which take channels eight at a time.
        fits_cudnn = x.is_cuda and x.dtype == torch.bfloat16 and not (weight.shape[0] % 8 or weight.shape[1] % 8)
        if self.relu and self.groups == 1 and fits_cudnn and torch.backends.cudnn.enabled:
            return torch.cudnn_convolution_relu(x, weight, bias, *self._settings, 1)
        y = F.conv2d(x, weight, bias, *self._settings, self.groups)
        return y.relu_() if self.relu else y

    def gradients(self, diff: Tensor, x: Tensor, weight: Tensor, needed: tuple[bool, ...]) -> list[Tensor | None]:
        """Of the input, the weight and the bias, from that of the convolution's own output."""
        if self.uses_winograd(x, weight):
            return [
                winograd.convolve(diff, self.filters.of(weight, backward=True)) if needed[0] else None,
                winograd.filter_gradient(x, diff) if needed[1] else None,
                diff.sum((0, 2, 3)) if needed[2] else None,
            ]
        tensors = map(_channels_last, (diff, x, weight))
        diffs = torch.ops.aten.convolution_backward(
            *tensors, [len(weight)], *self._settings, False, [0, 0], self.groups, needed
        )
        return [diff if is_needed else None for diff, is_needed in zip(diffs, needed, strict=True)]

    def _pooled(self, y: Tensor) -> Tensor:
        return F.max_pool2d(_channels_last(y), *_POOL) if self.pool else y

    @property
    def _settings(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        return self.geometry.stride, self.geometry.pad, self.geometry.dilation


class _Differentiable(torch.autograd.Function):
    """Keeps only the input and the output. The output's sign is the ReLU's mask, after pooling too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, block: ConvBlock) -> Tensor:
        y, places = _channels_last(block.activated(x, weight, bias)), None
        ctx.block, ctx.unpooled_shape = block, y.shape
        if block.pool:
            y, places = torch.ops.aten.max_pool2d_with_indices(y, *_POOL)
        ctx.save_for_backward(x, weight, y if block.relu else None, places)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y, places = ctx.saved_tensors
        if y is not None:
            diff = torch.ops.aten.threshold_backward(_channels_last(diff), y, 0)
        if places is not None:
            # Torch wants the pooling's input, but reads only its shape and its layout.
            like = torch.empty(
                ctx.unpooled_shape, dtype=diff.dtype, device=diff.device, memory_format=torch.channels_last
            )
            diff = torch.ops.aten.max_pool2d_with_indices_backward(diff, like, *_POOL, places)
        return *ctx.block.gradients(diff, x, weight, ctx.needs_input_grad[:3]), None


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
