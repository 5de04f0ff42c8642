"""Convolution and its transpose over any number of axes. Torch itself has them for one, two and three."""

from collections.abc import Sequence

from caffe_repro.layers.lazy import F, Tensor
from caffe_repro.proto.schema import Shape

_MOST_NATIVE_AXES = 3


def padded(values: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """With zeros before and after each of the last axes. A negative margin cuts."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return F.pad(values, amounts) if any(amounts) else values


def convolve(
    batch: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, pad: Shape, dilation: Shape, group: int
) -> Tensor:
    if not stride:
        return F.conv1d(batch.unsqueeze(2), weight.unsqueeze(2), bias, groups=group).squeeze(2)
    if len(stride) <= _MOST_NATIVE_AXES:
        return getattr(F, f"conv{len(stride)}d")(batch, weight, bias, stride, pad, dilation, group)
    # The first spatial axis joins the batch, and each tap along it is a convolution with one axis fewer.
    batch = padded(batch, [(pad[0], pad[0]), *[(0, 0)] * len(pad[1:])])
    windows = batch.unfold(2, dilation[0] * (weight.shape[2] - 1) + 1, stride[0])[..., :: dilation[0]]
    taps = zip(windows.transpose(1, 2).flatten(0, 1).unbind(-1), weight.unbind(2), strict=True)
    parts = [
        convolve(rows, kernel, None if tap else bias, stride[1:], pad[1:], dilation[1:], group)
        for tap, (rows, kernel) in enumerate(taps)
    ]
    return sum(parts[1:], parts[0]).unflatten(0, (-1, windows.shape[2])).transpose(1, 2)


def deconvolve(
    batch: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, pad: Shape, dilation: Shape, group: int
) -> Tensor:
    if 1 <= len(stride) <= _MOST_NATIVE_AXES:
        return getattr(F, f"conv_transpose{len(stride)}d")(batch, weight, bias, stride, pad, 0, group, dilation)
    # It is a convolution of the input, spread out with zeros, by the kernel turned about.
    margins = []
    for axis, (step, cut, gap) in enumerate(zip(stride, pad, dilation, strict=True), start=2):
        batch = F.pad(batch.movedim(axis, -1).unsqueeze(-1), (0, step - 1)).flatten(-2).movedim(-1, axis)
        margin = gap * (weight.shape[axis] - 1) - cut
        margins.append((margin, margin - step + 1))
    turned = weight.unflatten(0, (group, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    return convolve(padded(batch, margins), turned, bias, (1,) * len(stride), (0,) * len(stride), dilation, group)
