"""Caffe's SGD update and the weights' cast to bf16, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

_VALUES = 2048  # per program


@triton.jit
def sgd_kernel(
    weight, diff, velocity, copy, factor, decay, momentum, total, NESTEROV: tl.constexpr, VALUES: tl.constexpr
):
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    exists = places < total
    values = tl.load(weight + places, exists)
    descent = tl.load(diff + places, exists) * tl.load(factor) + values * decay
    step = descent + tl.load(velocity + places, exists) * momentum
    tl.store(velocity + places, step, exists)
    values -= descent + step * momentum if NESTEROV else step
    tl.store(weight + places, values, exists)
    tl.store(copy + places, values.to(tl.bfloat16), exists)


def sgd(
    weight: Tensor,
    diff: Tensor,
    velocity: Tensor,
    copy: Tensor,
    factor: Tensor,
    decay: float,
    momentum: float,
    nesterov: bool,
) -> None:
    """`factor` and `decay` include the rate."""
    grid = (triton.cdiv(weight.numel(), _VALUES),)
    sgd_kernel[grid](
        weight, diff.contiguous(), velocity, copy, factor, decay, momentum, weight.numel(), nesterov, _VALUES
    )
