"""The VGG paper and Caffe's models on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from caffe_repro.errors import CaffeReproError

if TYPE_CHECKING:
    from caffe_repro.fast.loading import load_net

__version__ = "0.1.0"
__all__ = ["CaffeReproError", "load_net"]

# Imported on first use: torch takes seconds to load, and several commands never need it.
_HOMES = {"load_net": "caffe_repro.fast.loading"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
