"""Convolution, bias and ReLU as one operation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_repro.layers.convolution import Geometry


class ConvReLU(torch.autograd.Function):
    """Keeps only the input and the output: the output's sign is the ReLU's mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int) -> Tensor:
        x, weight = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, weight))
        settings = ctx.settings = (geometry.stride, geometry.pad, geometry.dilation)
        ctx.groups = groups
        if x.dtype == torch.bfloat16 and groups == 1 and x.is_cuda and torch.backends.cudnn.enabled:
            y = torch.cudnn_convolution_relu(x, weight, bias, *settings, groups)
        else:
            y = F.conv2d(x, weight, bias, *settings, groups).relu_()
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, top_diff: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        masked = torch.ops.aten.threshold_backward(top_diff, y, 0)
        diffs = torch.ops.aten.convolution_backward(
            masked,
            x,
            weight,
            [weight.shape[0]],
            *ctx.settings,
            False,
            [0, 0],
            ctx.groups,
            ctx.needs_input_grad[:3],
        )
        return (
            *(diff if needed else None for diff, needed in zip(diffs, ctx.needs_input_grad, strict=False)),
            None,
            None,
        )
