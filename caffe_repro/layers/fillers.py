"""Caffe's ways to initialise a blob."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from caffe_repro.errors import did_you_mean
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import Message, Shape, enum_name


@dataclass(frozen=True, eq=False)
class GivenValues:
    """Stands where a filler would, for a blob whose first values the layer has made itself."""

    values: Any  # a numpy array


def given_or_constant(options: Message, value: float) -> Message:
    """For the few layers whose blob does not start at 0 by default."""
    return options.filler if options.HasField("filler") else schema.FillerParameter(value=value)


def gives_zeros(filler: Message | None) -> bool:
    if isinstance(filler, GivenValues):
        return not filler.values.any()
    return filler is None or (filler.type, filler.value) == ("constant", 0)


def check_filler(filler: Message, shape: Shape, origin: Origin) -> None:
    if isinstance(filler, GivenValues):
        return
    if filler.type not in _FILLERS:
        raise origin.error(f'unknown filler type "{filler.type}"', did_you_mean(filler.type, _FILLERS))
    if filler.sparse >= 0 and filler.type != "gaussian":
        raise origin.error("only the gaussian filler can be sparse")
    if filler.type == "gaussian" and not filler.std > 0:
        raise origin.error("a gaussian filler's std must be positive")
    if filler.type == "uniform" and filler.min > filler.max:
        raise origin.error("a uniform filler's min is above its max")
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise origin.error("the bilinear filler needs a square 2-D kernel")


def filled(filler: Message | None, shape: Shape) -> Tensor:
    """Drawn on the CPU from torch's generator, so a seed gives the same blob on any device."""
    if filler is None:
        return torch.zeros(shape, dtype=torch.float32)
    if isinstance(filler, GivenValues):
        return torch.tensor(filler.values)
    return _FILLERS[filler.type](torch.empty(shape, dtype=torch.float32), filler)


def _rows(blob: Tensor) -> int:
    return blob.shape[0] if blob.ndim else 1


def _fan(blob: Tensor, filler: Message) -> float:
    """From the stored layout, whatever the layer: the two fans swap meanings for Deconvolution."""
    fan_in = blob.numel() / _rows(blob)
    fan_out = blob.numel() / (blob.shape[1] if blob.ndim > 1 else 1)
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[enum_name(filler, "variance_norm")]


def _gaussian(blob: Tensor, filler: Message) -> Tensor:
    blob.normal_(filler.mean, filler.std)
    if filler.sparse >= 0:
        blob *= torch.rand(blob.shape) < filler.sparse / _rows(blob)
    return blob


def _xavier(blob: Tensor, filler: Message) -> Tensor:
    limit = math.sqrt(3 / _fan(blob, filler))
    return blob.uniform_(-limit, limit)


def _positive_unitball(blob: Tensor, filler: Message) -> Tensor:
    rows = blob.uniform_().view(_rows(blob), -1)
    rows /= rows.sum(1, keepdim=True)
    return blob


def _bilinear(blob: Tensor, filler: Message) -> Tensor:
    size = blob.shape[-1]
    factor = math.ceil(size / 2)
    profile = 1 - (torch.arange(size) / factor - (size - 1) / (2 * factor)).abs()
    return blob.copy_(profile[:, None] * profile)


_FILLERS: dict[str, Callable[[Tensor, Message], Tensor]] = {
    "constant": lambda blob, filler: blob.fill_(filler.value),
    "uniform": lambda blob, filler: blob.uniform_(filler.min, filler.max),
    "gaussian": _gaussian,
    "xavier": _xavier,
    "msra": lambda blob, filler: blob.normal_(0, math.sqrt(2 / _fan(blob, filler))),
    "positive_unitball": _positive_unitball,
    "bilinear": _bilinear,
}
