"""Small random nets, built up layer by layer from a seed."""

import json
import math
import random
from typing import NamedTuple

import numpy as np

from caffe_repro.errors import CaffeReproError
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net

# Where Caffe's in-place gradient is right: one of the second kind straight after one of the first.
IGNORES_ITS_TOP = {"copy", "Convolution", "InnerProduct"}
SAFE_IN_PLACE = {"ReLU", "PReLU", "BatchNorm", "Scale", "Bias", "Sigmoid", "TanH", "Dropout"}
HONOURS_PROPAGATE_DOWN = {"Convolution", "InnerProduct", "Eltwise"}
LARGEST_BLOB = 600


class Blob(NamedTuple):
    name: str
    shape: tuple
    maker: str


def fields(options):
    """Prototxt from a dict. None leaves a field out, a list repeats it, and capitals are enum values."""
    parts = []
    for name, given in options.items():
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            if isinstance(value, dict):
                parts.append(f"{name} {{ {fields(value)} }}")
            else:
                is_enum = isinstance(value, str) and value.isupper() and name != "type"
                parts.append(f"{name}: {value if is_enum else json.dumps(value)}")
    return " ".join(parts)


class Sketch:
    """Values that take a gradient come from Parameter layers, so an ordinary backward pass reaches them all."""

    def __init__(self, seed, is_graph=False):
        self.seed, self.is_graph = seed, is_graph
        self.random = random.Random(seed)
        self.numbers = np.random.RandomState(self.random.getrandbits(32))
        self.phase = self.pick("TRAIN", "TEST")
        self.layers, self.inputs, self.parameters = [], {}, {}
        self.usable, self.read = [], set()
        self.has_backward = True
        self.refusal = None

    @property
    def text(self):
        return "".join(f"layer {{ {fields(layer)} }}\n" for layer in self.layers)

    def plan(self):
        return read_plan(parse_net(self.text), self.phase)

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, *choices):
        return self.pick(*choices) if self.chance(0.5) else None

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def axis_of(self, blob, first=0):
        """Any axis from `first` on, counted from either end."""
        return self.between(first, len(blob.shape) - 1) - self.pick(0, len(blob.shape))

    def given(self, values):
        name = f"input{len(self.layers)}"
        self.inputs[name] = np.asarray(values, np.float32)
        shape = self.inputs[name].shape
        self.layers.append({"name": name, "type": "Input", "top": name, "input_param": {"shape": {"dim": [*shape]}}})
        return Blob(name, shape, "Input")

    def integers(self, stop, shape):
        return self.given(self.numbers.randint(0, stop, shape))

    def fresh(self, shape, positive=False, ties=True):
        values = self.numbers.uniform(0.3, 2, shape) if positive else self.numbers.standard_normal(shape)
        if ties and not (positive or self.is_graph) and self.chance(0.3):
            values = np.round(np.multiply(values, 2)) / 2  # equal values and exact zeros show who wins a tie
        name, copy = f"parameter{len(self.layers)}", f"copy{len(self.layers)}"
        self.parameters[name] = np.asarray(values, np.float32)
        self.layers += [
            {"name": name, "type": "Parameter", "top": name, "parameter_param": {"shape": {"dim": [*shape]}}},
            {"name": copy, "type": "Power", "bottom": name, "top": copy},
        ]
        self.usable.append(Blob(copy, tuple(shape), "copy"))
        return self.usable[-1]

    def shape(self, least=1, most=5):
        axes = self.between(least, most)
        return tuple(self.between(1, 3 if axes > 4 or (axes == 4 and axis < 2) else 6) for axis in range(axes))

    def take(self, least=1, most=5, **kind):
        """A blob with this many axes: in a graph, one that is there already if any will do."""
        suitable = [blob for blob in self.usable if least <= len(blob.shape) <= most]
        if self.is_graph and suitable and not kind:
            return self.pick(*suitable[-3:])
        return self.fresh(self.shape(least, most), **kind)

    def like(self, shape, **kind):
        suitable = [blob for blob in self.usable if blob.shape == tuple(shape)]
        return self.pick(*suitable) if self.is_graph and suitable and not kind else self.fresh(tuple(shape), **kind)

    def add(self, type_name, bottoms, tops=1, is_last=False, **options):
        """Nothing is built on the tops of a layer that `is_last`. Raises our error if we refuse the layer."""
        name = f"{type_name.lower()}{len(self.layers)}"
        names = [f"{name}_{slot}" for slot in range(tops)]
        layer = {
            "name": name,
            "type": type_name,
            "bottom": [bottom.name for bottom in bottoms],
            "top": names,
            **options,
        }
        self.layers.append(layer)
        plan = self.plan()
        shapes = [plan.shapes[plan.graph.blobs[top]] for top in names]
        self.read.update(
            weighted := [top for top, w in zip(names, options.get("loss_weight") or (), strict=False) if w]
        )
        if bottoms and shapes[:1] == [bottoms[0].shape] and not (is_last or weighted) and self.chance(0.3):
            self._try_in_place(layer, bottoms)
        is_in_place = layer["top"][:1] == layer["bottom"][:1]
        can_block = type_name in HONOURS_PROPAGATE_DOWN or (type_name == "Concat" and len(bottoms) > 1)
        if self.is_graph and can_block and not is_in_place and self.chance(0.15):
            layer["propagate_down"] = [self.chance(0.5) for _ in bottoms]
        self.read.update(layer["bottom"])
        self.read.difference_update(layer["top"][:is_in_place])
        maker = "in place" if is_in_place else type_name
        made = [Blob(top, shape, maker) for top, shape in zip(layer["top"], shapes, strict=True)]
        self.usable = [blob for blob in self.usable if blob.name not in layer["top"]] + ([] if is_last else made)
        return made

    def _try_in_place(self, layer, bottoms):
        first = bottoms[0]
        # Caffe aborts on each of these.
        if first.name in self.read or first in bottoms[1:] or first.maker == "Input":
            return
        if layer["type"] in ("AbsVal", "Flatten", "Reshape", "Split", "Slice", "Concat"):
            return
        own_name, layer["top"][0] = layer["top"][0], first.name
        try:
            self.plan()
        except CaffeReproError:
            layer["top"][0] = own_name
            return
        turns_sign = (layer.get("relu_param", {}).get("negative_slope") or 0) < 0
        self.has_backward &= layer["type"] in SAFE_IN_PLACE and first.maker in IGNORES_ITS_TOP and not turns_sign

    def grow(self, case):
        """Adds a case's layers, or in a graph nothing if they do not fit."""
        before = {name: getattr(self, name).copy() for name in ("layers", "inputs", "parameters", "usable", "read")}
        try:
            case(self)
        except CaffeReproError as error:
            self.refusal = error
        too_large = any(math.prod(blob.shape) > LARGEST_BLOB for blob in self.usable)
        if self.is_graph and (self.refusal or too_large):
            vars(self).update(before, refusal=None)

    def finish(self):
        """Each loose end joins the loss through random weights, so that every element has its own top diff."""
        for blob in self.usable if not self.refusal else []:
            if blob.name not in self.read:
                probe = (
                    {"type": "Scale", "scale_param": {"axis": 0, "num_axes": -1}} if blob.shape else {"type": "Power"}
                )
                name = f"probe_{blob.name}"
                self.layers.append({"name": name, **probe, "bottom": blob.name, "top": name, "loss_weight": 1})
        if not self.refusal:
            try:
                self.plan()
            except CaffeReproError as error:
                self.refusal = error
        return self
