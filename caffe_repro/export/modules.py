"""The torch.nn module that a person would write in place of a functional call.

Each builder takes the arguments of its function. They know torch's API, and nothing about Caffe.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.nn.functional as F

from caffe_repro.export.ir import Call, Constant, Size, Variable, leaves


@dataclass(frozen=True)
class Module:
    class_name: str
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Constant] = field(default_factory=dict)  # by their keys in its state_dict


def module_for(call: Call) -> Module | None:
    """Only for a call with one variable, which comes first, and otherwise fixed arguments."""
    rest = leaves((call.args[1:], call.kwargs))
    if call.function not in _BUILDERS or not call.args or any(isinstance(leaf, Variable | Size) for leaf in rest):
        return None
    return _BUILDERS[call.function](call.first_rank, *call.args[1:], **call.kwargs)


def _single(sizes: Any) -> Any:
    """3 for (3, 3)."""
    if isinstance(sizes, list | tuple):
        return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
    return sizes


def _changed(**values_and_defaults: tuple[Any, Any]) -> dict[str, Any]:
    return {name: _single(value) for name, (value, usual) in values_and_defaults.items() if _single(value) != usual}


def _present(**tensors: Constant | None) -> dict[str, Constant]:
    return {name: tensor for name, tensor in tensors.items() if tensor}


def _convolution(
    rank: int,
    weight: Constant,
    bias: Constant | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Module:
    outputs, inputs, *kernel = weight.tensor.shape
    options = _changed(
        stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1), groups=(groups, 1), bias=(bool(bias), True)
    )
    args = (inputs * groups, outputs, _single(kernel))
    return Module(f"Conv{len(kernel)}d", args, options, _present(weight=weight, bias=bias))


def _transposed_convolution(
    rank: int,
    weight: Constant,
    bias: Constant | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Module:
    plain = _convolution(rank, weight, bias, stride, padding, dilation, groups)
    outputs, inputs, kernel = plain.args
    options = plain.options | _changed(output_padding=(output_padding, 0))
    return Module(plain.class_name.replace("Conv", "ConvTranspose"), (inputs, outputs, kernel), options, plain.tensors)


def _linear(rank: int, weight: Constant, bias: Constant | None = None) -> Module:
    options = _changed(bias=(bool(bias), True))
    return Module("Linear", tuple(weight.tensor.shape[::-1]), options, _present(weight=weight, bias=bias))


def _batch_norm(
    rank: int,
    running_mean: Constant | None,
    running_var: Constant | None,
    weight: Constant | None = None,
    bias: Constant | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Module | None:
    if training or not running_mean or bool(weight) != bool(bias) or rank > 5:
        return None
    tensors = _present(running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    options = {"eps": eps, **_changed(affine=(bool(weight), True))}
    return Module(f"BatchNorm{max(1, rank - 2)}d", (len(running_mean.tensor),), options, tensors)


def _prelu(rank: int, weight: Constant) -> Module | None:
    return Module("PReLU", (len(weight.tensor),), tensors={"weight": weight}) if weight.tensor.ndim == 1 else None


def _embedding(rank: int, weight: Constant, **options: Any) -> Module | None:
    if options.get("max_norm") is not None:  # the only option that changes the forward pass
        return None
    return Module("Embedding", tuple(weight.tensor.shape), tensors={"weight": weight})


def _pool(class_name: str, usual: dict[str, Any], rank: int, kernel_size: Any, *args: Any, **kwargs: Any) -> Module:
    given = dict(zip(usual, args, strict=False)) | kwargs
    options = _changed(**{name: (value, usual[name]) for name, value in given.items()})
    return Module(class_name, (_single(kernel_size),), options)


def _dropout(rank: int, p: float = 0.5, training: bool = True, inplace: bool = False) -> Module | None:
    return None if training else Module("Dropout", (p,))


_MAX_POOL_DEFAULTS = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
_AVG_POOL_DEFAULTS = {
    "stride": None,
    "padding": 0,
    "ceil_mode": False,
    "count_include_pad": True,
    "divisor_override": None,
}

_BUILDERS: dict[Any, Callable[..., Module | None]] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_convolution),
    **dict.fromkeys((F.max_pool2d, F.max_pool2d_with_indices), partial(_pool, "MaxPool2d", _MAX_POOL_DEFAULTS)),
    F.avg_pool2d: partial(_pool, "AvgPool2d", _AVG_POOL_DEFAULTS),
    F.batch_norm: _batch_norm,
    F.dropout: _dropout,
    F.embedding: _embedding,
    F.linear: _linear,
    F.prelu: _prelu,
}
