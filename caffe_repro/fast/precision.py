"""Which device a net runs on, and in what arithmetic. What cannot be had is an error, never a substitute."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, cast, get_args

import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.fast import opt_in
from caffe_repro.fast.copies import WeightCopies
from caffe_repro.net.program import Step

Precision = Literal["fp32", "tf32", "bf16", "fp8"]

_FIRST_GPU_WITH_BF16 = (8, 0)  # and with TF32
_MOST_ROWS_IN_FP32 = 16  # on a CPU, casting an InnerProduct's weights takes longer than so small a product


def choose_device(name: str | torch.device | None) -> torch.device:
    """With no name, a GPU if there is one."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise CaffeReproError(f'unknown device "{name}"', hint="use cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise CaffeReproError(
            f"device {device} is not available: torch sees {counted(count, 'GPU')}", hint="use the device cpu"
        )
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


def why_unavailable(precision: Precision, device: torch.device) -> str | None:
    recent_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_BF16
    if precision == "fp8" and not opt_in.runs_convolution_kernels(device):
        return "it needs an NVIDIA Hopper GPU, and Triton"
    if (precision == "tf32" or (precision == "bf16" and device.type != "cpu")) and not recent_gpu:
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    return None


def parse_precision(name: str) -> Precision:
    if name not in get_args(Precision):
        raise CaffeReproError(f'unknown precision "{name}"', hint=f"use one of {', '.join(get_args(Precision))}")
    return cast(Precision, name)


def choose_precision(name: str, device: torch.device) -> Precision:
    precision = parse_precision(name)
    if reason := why_unavailable(precision, device):
        raise CaffeReproError(f"precision {precision} cannot be had on {device}: {reason}", hint="use fp32")
    return precision


def wished_precision(name: str, device: torch.device) -> Precision:
    """A solver file's wish holds only on a GPU that can meet it."""
    wish = parse_precision(name)
    return wish if device.type == "cuda" and not why_unavailable(wish, device) else "fp32"


def is_reduced(precision: Precision) -> bool:
    """Whether activations are bf16. With FP8 they are too, outside the convolutions that have kernels."""
    return precision in ("bf16", "fp8")


def set_tf32(allowed: bool) -> None:
    """Torch's switches are global, and stay set because the backward pass reads them later."""
    torch.backends.cudnn.allow_tf32 = allowed
    torch.backends.cuda.matmul.allow_tf32 = allowed


def in_bf16(step: Step, copies: WeightCopies | None = None) -> Step:
    """Casts around a step. The float32 parameters stay the masters, and their gradients stay float32."""
    arithmetic = step.layers[0].layer.arithmetic
    if arithmetic == "any":
        return step
    dtype = torch.bfloat16 if arithmetic == "matrix" else torch.float32
    cast_param = copies.of if copies and arithmetic == "matrix" else partial(Tensor.to, dtype=dtype)
    is_one_product = step.layers[0].node.type == "InnerProduct"

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        if is_one_product and bottoms[0].is_cpu and len(bottoms[0]) <= _MOST_ROWS_IN_FP32 and not copies:
            return step.compute([bottoms[0].float()], params)
        return step.compute([bottom.to(dtype) for bottom in bottoms], list(map(cast_param, params)))

    return replace(step, compute=compute)
