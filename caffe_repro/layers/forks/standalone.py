"""Forward passes whose steps depend on the data, so that no trace of them holds for other data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from caffe_repro.layers.lazy import Tensor, torch


@dataclass(frozen=True)
class Standalone:
    """Decorates a function that a tracer sees as one call, and that the PyTorch export copies as source.

    It may use torch, F and its module's other functions, and no more. In a layer, it returns the only top.
    """

    function: Callable[..., Any]

    def __call__(self, *tensors: Tensor, **options: Any) -> Tensor:
        if torch.overrides.has_torch_function(tensors):
            return torch.overrides.handle_torch_function(self, tensors, *tensors, **options)
        return self.function(*tensors, **options)
