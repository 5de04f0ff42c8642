"""What follows a convolution and its ReLU: the pooling, and the gradients of both. Tensors are channels-last."""

from typing import Protocol

import torch
from torch import Tensor

from caffe_repro.fast import opt_in

POOL = ((2, 2), (2, 2), (0, 0), (1, 1), True)  # kernel, stride, padding, dilation, and rounding up


class Epilogue(Protocol):
    """A gradient comes with its sum for each channel, the bias's gradient, if that was free to compute."""

    def pool(self, y: Tensor) -> tuple[Tensor, Tensor]: ...

    def unpool(
        self, diff: Tensor, pooled: Tensor, codes: Tensor, shape: torch.Size
    ) -> tuple[Tensor, Tensor | None]: ...

    def masked(self, diff: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]: ...


class _Stock:
    def pool(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.aten.max_pool2d_with_indices(y, *POOL)

    def unpool(self, diff: Tensor, pooled: Tensor, codes: Tensor, shape: torch.Size) -> tuple[Tensor, None]:
        # Torch wants the pooling's input, but reads only its shape and its layout.
        like = torch.empty(shape, dtype=diff.dtype, device=diff.device, memory_format=torch.channels_last)
        return torch.ops.aten.max_pool2d_with_indices_backward(self.masked(diff, pooled)[0], like, *POOL, codes), None

    def masked(self, diff: Tensor, y: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(diff, y, 0), None


def epilogue_for(y: Tensor) -> Epilogue:
    if not (opt_in.wants_triton() and opt_in.runs_kernels(y.device)):
        return _Stock()
    from caffe_repro.fast.kernels import epilogue

    return epilogue if epilogue.suits(y) else _Stock()
