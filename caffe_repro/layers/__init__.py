"""What each Caffe layer type means. Importing a family registers its types."""

from caffe_repro.layers import activation, convolution, forks, inner_product, loss, normalization, pooling, sources
from caffe_repro.layers.base import BlobSpec, Layer
from caffe_repro.layers.registry import register

__all__ = [
    "BlobSpec",
    "Layer",
    "activation",
    "convolution",
    "forks",
    "inner_product",
    "loss",
    "normalization",
    "pooling",
    "register",
    "sources",
]
