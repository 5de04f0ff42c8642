"""Lasting bf16 copies of weights, for a solver, which alone changes weights and keeps these current."""

from typing import Any

import torch
from torch import Tensor

_FEWEST_VALUES = 2**20  # smaller weights are cast in less time than a kernel of their own takes to launch


class WeightCopies:
    def __init__(self) -> None:
        self.by_weight: dict[Tensor, Tensor] = {}

    def of(self, weight: Tensor) -> Tensor:
        """Like a cast, it passes its gradient on to the weight."""
        if weight.numel() < _FEWEST_VALUES or not weight.is_contiguous():
            return weight.to(torch.bfloat16)
        if weight not in self.by_weight:
            self.by_weight[weight] = weight.detach().to(torch.bfloat16)
        return _StandIn.apply(weight, self.by_weight[weight])


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor, None]:
        return diff.to(torch.float32, memory_format=torch.contiguous_format), None
