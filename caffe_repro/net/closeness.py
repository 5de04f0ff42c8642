"""How far one array is from another."""

import math

import torch
from torch import Tensor

_SENTINEL = 1e38  # an empty pooling window holds -FLT_MAX, which would dwarf every real value


def magnitude(values: Tensor) -> float:
    """The largest real value, or 1 if all are zero."""
    sizes = values.abs()
    return (float(sizes.masked_fill_(~(sizes < _SENTINEL), 0).max()) if values.numel() else 0.0) or 1.0


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference over their largest value. Infinities and NaNs must be the same on both sides."""
    if not theirs.numel():
        return 0.0
    gaps = (ours - theirs).abs_()
    largest = float(gaps.max())
    if not math.isfinite(largest):
        alike = (ours == theirs) | (ours.isnan() & theirs.isnan())
        largest = float(gaps.masked_fill_(alike, 0).nan_to_num_(math.inf, math.inf).max())
    return largest / magnitude(theirs)


def jittered(values: Tensor, generator: torch.Generator) -> Tensor:
    """Off by a few units in the last place, as after any other order of arithmetic. Indices and zeros stay."""
    noise = torch.randn(values.shape, generator=generator).to(values.device)
    return torch.where(values == values.round(), values, values * (1 + noise * 2**-21))
