"""Joins a Python layer's own forward and backward passes to autograd."""

from typing import Any

import torch
from torch import Tensor


class HostFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.like = layer, operands[0].new_empty(0) if operands else torch.empty(0)
        ctx.ticket = layer.latest_pass = object()
        tops = layer.forward_on_host([operand.detach().cpu().numpy() for operand in operands])
        return tuple(torch.from_numpy(top).to(ctx.like) for top in tops)

    @staticmethod
    def backward(ctx: Any, *top_diffs: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.ticket is not ctx.layer.latest_pass:
            raise ctx.layer.error("a Python layer keeps one pass's blobs: run backward before the next forward")
        wanted = ctx.needs_input_grad[1:]
        diffs = ctx.layer.backward_on_host([diff.cpu().numpy() for diff in top_diffs], wanted)
        return None, *(torch.from_numpy(d).to(ctx.like) if w else None for d, w in zip(diffs, wanted, strict=True))
