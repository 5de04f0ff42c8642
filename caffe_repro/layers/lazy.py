"""torch, imported on first use: shapes and counts need none of it, and it takes seconds to load."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # tools that probe every global must not trigger the import
            raise AttributeError(attribute)
        value = getattr(import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import Tensor
else:
    torch, F, Tensor = _LazyModule("torch"), _LazyModule("torch.nn.functional"), Any

__all__ = ["F", "Tensor", "torch"]
