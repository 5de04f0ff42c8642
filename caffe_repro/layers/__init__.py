"""What each Caffe layer type means. Importing a family registers its types."""

from caffe_repro.layers import (
    activation,
    arithmetic,
    convolution,
    forks,
    generators,
    inner_product,
    loss,
    normalization,
    pooling,
    python_layer,
    recurrent,
    reshaping,
    selection,
    sinks,
    sources,
    target_loss,
)
from caffe_repro.layers.base import BlobSpec, Layer
from caffe_repro.layers.registry import at_least, register

__all__ = [
    "BlobSpec",
    "Layer",
    "activation",
    "arithmetic",
    "at_least",
    "convolution",
    "forks",
    "generators",
    "inner_product",
    "loss",
    "normalization",
    "pooling",
    "python_layer",
    "recurrent",
    "register",
    "reshaping",
    "selection",
    "sinks",
    "sources",
    "target_loss",
]
