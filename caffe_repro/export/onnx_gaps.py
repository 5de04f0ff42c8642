"""Torch calls that its ONNX exporter refuses or gets wrong, each with an equal call that it gets right."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_repro.export.ir import Call, Trace
from caffe_repro.layers.forks.standalone import Standalone


def with_gaps_filled(trace: Trace) -> Trace:
    return replace(trace, calls=tuple(map(_filled, trace.calls)))


def _filled(call: Call) -> Call:
    if call.function is F.avg_pool2d and call.kwargs == {"divisor_override": 1} and len(call.args) == 3:
        return replace(call, function=sum_pool, kwargs={})
    if call.function is Tensor.sort and call.kwargs.keys() == {"dim", "descending", "stable"}:
        return replace(call, function=stable_sort, kwargs={name: call.kwargs[name] for name in ("dim", "descending")})
    if call.function is torch.chunk and len(call.args) == 3 and call.args[2] % call.first_rank == 0:
        return replace(call, function=split_batch, args=call.args[:2])
    if call.function is torch.batch_norm and len(call.args) == 9:
        bottom, weight, bias, _, _, training, _, eps, _ = call.args
        if training and weight is None and bias is None:
            return replace(call, function=standardize_batch, args=(bottom, eps))
    return call


@Standalone
def sum_pool(x: Tensor, kernel: tuple[int, int], stride: tuple[int, int]) -> Tensor:
    """The exporter ignores divisor_override."""
    return F.avg_pool2d(x, kernel, stride) * (kernel[0] * kernel[1])


@Standalone
def stable_sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The exporter has no stable sort, but ONNX defines TopK as stable."""
    return x.topk(x.shape[dim], dim, largest=descending)


@Standalone
def split_batch(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    """The exporter fails on chunks of a dynamic axis. Unlike torch.chunk, this insists on equal parts."""
    return x.reshape(parts, -1, *x.shape[1:]).unbind(0)


@Standalone
def standardize_batch(x: Tensor, eps: float) -> Tensor:
    """The exporter turns a batch norm in training mode into one with stored statistics."""
    axes = (0, *range(2, x.ndim))
    centered = x - x.mean(axes, keepdim=True)
    return centered / torch.sqrt(centered.square().mean(axes, keepdim=True) + eps)
