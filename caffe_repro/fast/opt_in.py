"""Paths that have never run on a GPU. Each stays off until the user asks for it."""

import os
from importlib.util import find_spec

import torch

from caffe_repro.errors import CaffeReproError

_HOPPER = 9


def wants_triton() -> bool:
    if os.environ.get("CAFFE_REPRO_TRITON") != "1":
        return False
    if not find_spec("triton"):
        raise CaffeReproError("CAFFE_REPRO_TRITON is set, but Triton is not installed")
    return True


def wants_cuda_graphs() -> bool:
    return os.environ.get("CAFFE_REPRO_CUDA_GRAPHS") == "1"


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def runs_convolution_kernels(device: torch.device) -> bool:
    """They are built on Hopper's tensor descriptors, and their tiles need its shared memory."""
    is_suitable = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == _HOPPER
    return runs_kernels(device) and is_suitable and bool(find_spec("triton"))
