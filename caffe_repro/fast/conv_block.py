"""Convolution, bias, ReLU and 2x2 max pooling as one operation, forward and backward."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from caffe_repro.fast import products, winograd
from caffe_repro.fast.epilogue import POOL, epilogue_for
from caffe_repro.layers.convolution import Geometry

Route = Literal["winograd", "product", "direct", "library"]

_MOST_DIRECT_MULTIPLICATIONS = 2_000_000  # up to here, oneDNN takes longer to set up than to run
_MOST_REMEMBERED_SHAPES = 256
_direct_convolution = torch._C._nn.thnn_conv2d  # type: ignore[attr-defined]  # im2col and a product, as in Caffe


@dataclass(frozen=True)
class ConvBlock:
    """Chooses, for each call, the fastest way that its tensors allow."""

    geometry: Geometry
    groups: int
    relu: bool
    pool: bool  # only after a ReLU
    filters: winograd.FilterCache = field(default_factory=winograd.FilterCache)
    _routes: dict[object, Route] = field(default_factory=dict)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        route, geometry = self.route(x, weight), self.geometry
        if route == "product":
            y = products.unfolded_convolution(x, weight, bias, geometry)
            return self._pooled(y.relu() if self.relu else y)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
            return _Differentiable.apply(x, weight, bias, self)
        if route == "direct":
            y = _direct_convolution(x, weight, geometry.kernel, bias, geometry.stride, geometry.pad)
            return self._pooled(y.relu_() if self.relu else y)
        if self.pool and route == "winograd" and geometry.dilation == (1, 1) and not (x.shape[2] % 2 or x.shape[3] % 2):
            return winograd.convolve(x, self.filters.of(weight), *self._spacing, bias, relu=True, pool=True)
        return self._pooled(self.activated(x, weight, bias))

    def route(self, x: Tensor, weight: Tensor) -> Route:
        """Remembered, since choosing takes as long as a small convolution."""
        if (route := self._routes.get(key := (x.shape, x.dtype, x.device))) is None:
            if len(self._routes) >= _MOST_REMEMBERED_SHAPES:
                self._routes.clear()
            route = self._routes[key] = self._choose_route(x, weight)
        return route

    def _choose_route(self, x: Tensor, weight: Tensor) -> Route:
        geometry = self.geometry
        if self.groups == 1 and winograd.suits(x, weight, geometry):
            return "winograd"
        if products.suits(x, weight, geometry, self.groups):
            return "product"
        is_dense = geometry.dilation == (1, 1) and self.groups == 1
        multiplications = len(x) * math.prod(geometry.output_sides(x.shape[2:])) * weight.numel()
        return "direct" if is_dense and x.is_cpu and multiplications <= _MOST_DIRECT_MULTIPLICATIONS else "library"

    def activated(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Everything but the pooling."""
        if self.route(x, weight) == "winograd":
            return winograd.convolve(x, self.filters.of(weight), *self._spacing, bias, self.relu)
        x, weight = channels_last(x), channels_last(weight)
        # cuDNN's fused kernels are made for tensor cores, which take channels eight at a time.
        fits_cudnn = x.is_cuda and x.dtype == torch.bfloat16 and not (weight.shape[0] % 8 or weight.shape[1] % 8)
        fits_cudnn &= x[:, 0].numel() * max(weight.shape[:2]) < 2**31  # only conv2d splits a batch beyond that
        if self.relu and self.groups == 1 and fits_cudnn and torch.backends.cudnn.enabled:
            return torch.cudnn_convolution_relu(x, weight, bias, *self._settings, 1)
        y = F.conv2d(x, weight, bias, *self._settings, self.groups)
        return y.relu_() if self.relu else y

    def gradients(self, diff: Tensor, x: Tensor, weight: Tensor, needed: tuple[bool, ...]) -> list[Tensor | None]:
        """Of the input, the weight and the bias, from that of the convolution's own output."""
        if self.route(x, weight) == "winograd":
            pad, dilation = self._spacing
            return [
                winograd.convolve(diff, self.filters.of(weight, backward=True), 2 * dilation - pad, dilation)
                if needed[0]
                else None,
                winograd.filter_gradient(x, diff, pad, dilation) if needed[1] else None,
                diff.sum((0, 2, 3)) if needed[2] else None,
            ]
        tensors = map(channels_last, (diff, x, weight))
        diffs = torch.ops.aten.convolution_backward(
            *tensors, [len(weight)], *self._settings, False, [0, 0], self.groups, needed
        )
        return [diff if is_needed else None for diff, is_needed in zip(diffs, needed, strict=True)]

    def _pooled(self, y: Tensor) -> Tensor:
        return torch.max_pool2d(channels_last(y), *POOL) if self.pool else y

    @property
    def _spacing(self) -> tuple[int, int]:
        """The padding and the dilation, which on Winograd's route are alike on both axes."""
        return self.geometry.pad[0], self.geometry.dilation[0]

    @property
    def _settings(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        return self.geometry.stride, self.geometry.pad, self.geometry.dilation


class _Differentiable(torch.autograd.Function):
    """Keeps only the input and the output. The output's sign is the ReLU's mask, after pooling too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, block: ConvBlock) -> Tensor:
        y, codes = channels_last(block.activated(x, weight, bias)), None
        ctx.block, ctx.epilogue, ctx.unpooled_shape = block, epilogue_for(y), y.shape
        if block.pool:
            y, codes = ctx.epilogue.pool(y)
        ctx.save_for_backward(x, weight, y if block.relu else None, codes)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y, codes = ctx.saved_tensors
        sums = None
        if codes is not None:
            diff, sums = ctx.epilogue.unpool(channels_last(diff), y, codes, ctx.unpooled_shape)
        elif y is not None:
            diff, sums = ctx.epilogue.masked(channels_last(diff), y)
        of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
        *diffs, bias_diff = ctx.block.gradients(diff, x, weight, (of_input, of_weight, of_bias and sums is None))
        return *diffs, sums if of_bias and sums is not None else bias_diff, None


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.shape[1] == 1:  # it is both layouts at once, and only its strides say which a result should have
        tensor = tensor.to(memory_format=torch.channels_last)
    return tensor.contiguous(memory_format=torch.channels_last)
