"""The Python entry point."""

from collections.abc import Iterable, Mapping

import torch

from caffe_repro.errors import StrPath
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.precision import choose_device, choose_precision
from caffe_repro.layers.python_layer import python_layers_allowed
from caffe_repro.net.matching import match_weights
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import NetFile
from caffe_repro.proto.schema import Phase, Shape
from caffe_repro.proto.weights import read_weights


def load_net(
    net: NetFile | StrPath,
    weights: StrPath | None = None,
    *,
    phase: Phase = "TEST",
    device: str | torch.device = "cpu",
    precision: str = "fp32",
    stages: Iterable[str] = (),
    level: int = 0,
    input_shapes: Mapping[str, Shape] | None = None,
    allow_fresh: bool = False,
    allow_python: bool = False,
) -> FastNet:
    """Builds a prototxt as a torch.nn.Module.

    `weights` must fill every layer, unless `allow_fresh` leaves the others to their fillers.
    `input_shapes` replace those that the file or its data would give.
    `allow_python` lets Python layers import, and so run, the modules that the file names.
    """
    chosen = choose_device(device)
    arithmetic = choose_precision(precision, chosen)
    with python_layers_allowed(allow_python):
        plan = read_plan(net, phase, stages, level, input_shapes)
    match = match_weights(plan, [] if weights is None else [read_weights(weights)], allow_fresh)
    return FastNet(plan, match, device=chosen, precision=arithmetic)
