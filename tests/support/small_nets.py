"""Nets written in a line or two, with weights and inputs that are the same on every machine."""

import math

import numpy as np

from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net


def inputs_text(**shapes):
    return "".join(
        f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ '
        f"{' '.join(f'dim: {side}' for side in shape)} }} }} }}\n"
        for name, shape in shapes.items()
    )


def layer_text(type_name, options="", bottoms="x", tops="y"):
    """The layer is named after its first top."""
    blobs = [f'bottom: "{name}"' for name in bottoms.split()] + [f'top: "{name}"' for name in tops.split()]
    return f'layer {{ name: "{tops.split()[0]}" type: "{type_name}" {" ".join(blobs)} {options} }}\n'


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def seeded_net(prototxt, phase="TEST", input_shapes=None):
    """Its weights keep the blobs of a deep net from dying out or blowing up."""
    net = Net(read_plan(parse_net(prototxt), phase, input_shapes=input_shapes))
    values = {}
    for index, param in enumerate(net.plan.params):
        draws = normal(*param.shape, seed=index + 1)
        if param.spec.name.endswith("weight"):
            values[index] = draws * math.sqrt(1.5 / math.prod(param.shape[1:]))
        else:
            is_offset = any(word in param.spec.name for word in ("bias", "shift", "mean"))
            values[index] = 0.1 * draws if is_offset else np.exp(0.1 * draws)
    net.assign({index: np.asarray(array, np.float32) for index, array in values.items()})
    return net
