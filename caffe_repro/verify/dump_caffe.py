"""Records every blob and gradient of a net, as real Caffe computes them, in one .npz file.

Run it where pycaffe works, on Python 2.7 or 3. It needs nothing but pycaffe:

    python dump_caffe.py net.prototxt net.caffemodel --out dump.npz

Then, on any machine:

    caffe-repro verify layers net.prototxt net.caffemodel --against dump.npz
"""
# This file must stay valid Python 2.7: no annotations, f-strings or pathlib.
# ruff: noqa: B905, PTH107, PTH119, PTH123, RUF005, UP031
# mypy: ignore-errors

import argparse
import io
import json
import os
import tempfile
import zipfile
from contextlib import contextmanager

os.environ.setdefault("GLOG_minloglevel", "2")

import caffe
import numpy as np
from caffe.proto import caffe_pb2

FORMAT = 1

FILLED_BY_THE_CALLER = ("Input", "MemoryData")
NO_BACKWARD = ("Accuracy", "ArgMax", "Threshold", "PriorBox", "DetectionOutput", "DetectionEvaluate")
# Bottoms that hold labels, indices or flags, and so take no gradient.
DISCRETE_BOTTOMS = {
    "Accuracy": [1],
    "BatchReindex": [1],
    "ContrastiveLoss": [2],
    "Embed": [0],
    "Filter": [-1],
    "HingeLoss": [1],
    "InfogainLoss": [1, 2],
    "LSTM": [1],
    "LSTMUnit": [2],
    "MultinomialLogisticLoss": [1],
    "RNN": [1],
    "SigmoidCrossEntropyLoss": [1],
    "SoftmaxWithLoss": [1],
}
# With force_backward these ask for the gradient of a discrete bottom, and abort.
ABORT_WHEN_FORCED = ("BatchReindex", "Embed", "Filter", "InfogainLoss")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("net")
    parser.add_argument("weights", nargs="?", help="without it, random weights are drawn and recorded")
    parser.add_argument("--out", default="dump.npz")
    parser.add_argument("--inputs", help="an .npz of arrays named after the net's inputs; the others are random")
    parser.add_argument("--batch-size", type=int, help="replaces the first dimension of random inputs")
    parser.add_argument("--phase", default="TEST", choices=["TRAIN", "TEST"])
    parser.add_argument("--stage", action="append", default=[])
    parser.add_argument("--level", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", type=int, help="the device to use; by default the CPU")
    parser.add_argument("--no-gradients", action="store_true", help="for nets whose layers have no backward pass")
    return parser.parse_args()


@contextmanager
def scratch_file():
    handle, path = tempfile.mkstemp()
    os.close(handle)
    try:
        yield path
    finally:
        os.remove(path)


def copy_of(blob, field="data"):
    # Caffe aborts on touching the memory of an empty blob.
    return np.array(getattr(blob, field)) if blob.count else np.zeros(tuple(blob.shape), np.float32)


def assign(blob, values, field="data"):
    if blob.count:
        getattr(blob, field)[...] = values


def definitions_of(net):
    """The layers after Caffe's own upgrades and filtering. pycaffe shows them only in a saved model."""
    # A blob keeps its memory when it shrinks, so the weights survive this and stay out of the file.
    large = [(blob, tuple(blob.shape)) for layer in net.layers for blob in layer.blobs if blob.count > 1]
    for blob, _ in large:
        blob.reshape(1)
    with scratch_file() as path:
        net.save(path)
        with open(path, "rb") as saved:
            definitions = caffe_pb2.NetParameter.FromString(saved.read()).layer
    for blob, shape in large:
        blob.reshape(*shape)
    return list(definitions)


def discrete_slots(definition):
    count = len(definition.bottom)
    return {slot % count for slot in DISCRETE_BOTTOMS.get(definition.type, []) if slot < count}


def discrete_blobs(definitions):
    """Names of the blobs that end up as labels, indices or flags without passing through any weights."""
    names = set()
    for definition in reversed(definitions):
        if names.intersection(definition.top) and not definition.blobs:
            names.update(definition.bottom)
        names.update(definition.bottom[slot] for slot in discrete_slots(definition))
    return names


def draw_weights(net, random):
    """Values that keep activations near 1. Deploy files have no fillers, and zeros would prove nothing."""
    for layer in net.layers:
        for position, blob in enumerate(layer.blobs):
            shape = tuple(blob.shape)
            if layer.type == "BatchNorm" and position > 0:
                blob.data[...] = random.uniform(0.5, 1.5, shape)
            elif layer.type == "Scale" and position == 0:
                blob.data[...] = random.uniform(0.4, 1, shape)
            elif len(shape) > 1:
                limit = np.sqrt(6.0 * shape[0] / blob.count)
                for row in blob.data:  # row by row, as a float64 copy of a large layer may not fit
                    row[...] = random.uniform(-limit, limit, row.shape)
            else:
                blob.data[...] = random.normal(0, 0.1, shape)


class Alone:
    """One layer in a net of its own, not in place. No other layer can then stop or corrupt its gradient."""

    def __init__(self, definition, bottoms, blobs):
        net = caffe_pb2.NetParameter(force_backward=definition.type not in ABORT_WHEN_FORCED)
        self.bottom_names = ["bottom%d" % slot for slot in range(len(bottoms))]
        self.top_names = ["top%d" % slot for slot in range(len(definition.top) or 1)]
        for slot, name in enumerate(self.bottom_names):
            if net.force_backward or slot in discrete_slots(definition):
                net.input.append(name)
                net.input_shape.add().dim.extend(bottoms[slot].shape)
            else:
                holder = net.layer.add(name=name, type="Parameter", top=[name])
                holder.parameter_param.shape.dim.extend(bottoms[slot].shape)
        layer = net.layer.add()
        layer.CopyFrom(definition)
        for field in ("bottom", "top", "blobs", "param", "include", "exclude", "propagate_down", "loss_weight"):
            layer.ClearField(field)
        layer.bottom.extend(self.bottom_names)
        layer.top.extend(self.top_names)
        if not net.force_backward:
            layer.loss_weight.extend([1] * len(layer.top))
        with scratch_file() as path:
            with open(path, "w") as text:
                text.write(str(net))
            self.net = caffe.Net(path, caffe.TEST)  # the definition carries its own phase
        self.index = len(self.net.layers) - 1
        self.blobs = list(self.net.layers[self.index].blobs)
        for blob, values in zip(self.blobs, blobs):
            assign(blob, values)
        if self.index:
            self.net._forward(0, self.index - 1)  # Parameter layers attach their memory here
        for slot, name in enumerate(self.bottom_names):
            assign(self.net.blobs[name], bottoms[slot])
        self.net._forward(self.index, self.index)

    def tops(self):
        return [copy_of(self.net.blobs[name]) for name in self.top_names]

    def backward(self, top_diffs):
        for slot, name in enumerate(self.top_names):
            assign(self.net.blobs[name], top_diffs[slot], "diff")
        self.net._backward(self.index, self.index)
        bottom_diffs = [copy_of(self.net.blobs[name], "diff") for name in self.bottom_names]
        return bottom_diffs, [copy_of(blob, "diff") for blob in self.blobs]


class Recorder:
    """Arrays are named LAYER/KIND/SLOT, where LAYER counts the layers that the net's file has."""

    def __init__(self, arguments, archive):
        self.arguments, self.archive = arguments, archive
        self.random = np.random.RandomState(arguments.seed)
        self.given = dict(np.load(arguments.inputs)) if arguments.inputs else {}
        self.layers = []
        self.tops = {}  # by (layer, slot)
        self.latest = {}  # each blob name's (layer, slot)
        self.differentiable = []

    def write(self, name, array):
        stream = io.BytesIO()
        np.save(stream, array)
        self.archive.writestr(name + ".npy", stream.getvalue())

    def write_all(self, number, kind, arrays):
        for slot, array in enumerate(arrays):
            self.write("%d/%s/%d" % (number, kind, slot), array)

    def add_layer(self, name, type_name, top_names, tops):
        number = len(self.layers)
        self.layers.append({"name": name, "type": type_name, "tops": list(top_names)})
        self.write_all(number, "top", tops)
        self.tops.update(((number, slot), top) for slot, top in enumerate(tops))
        self.latest.update((top_name, (number, slot)) for slot, top_name in enumerate(top_names))

    def fill(self, name, blob, is_discrete):
        shape = tuple(blob.shape)
        if self.arguments.batch_size and shape:
            shape = (self.arguments.batch_size,) + shape[1:]
        drawn = self.random.randint(0, 2, shape) if is_discrete else self.random.standard_normal(shape)
        values = np.asarray(self.given.pop(name, drawn))
        blob.reshape(*values.shape)
        assign(blob, values)
        return copy_of(blob)

    def forward(self, net):
        with open(self.arguments.net, "rb") as net_file:
            net_text = net_file.read().decode("utf-8", "replace")
        blobs, definitions = net.blobs, definitions_of(net)
        discrete = discrete_blobs(definitions)
        if net.inputs and not any(definition.type == "Input" for definition in definitions):  # Caffe before 2016
            self.add_layer("input", "Input", net.inputs, [self.fill(n, blobs[n], n in discrete) for n in net.inputs])
        for index, definition in enumerate(definitions):
            number, names = len(self.layers), definition.top
            if definition.type in FILLED_BY_THE_CALLER:
                tops = [self.fill(name, blobs[name], name in discrete) for name in names]
                self.add_layer(definition.name, definition.type, names, tops)
                continue
            weights = [blob.data for blob in net.layers[index].blobs]
            if not self.arguments.weights:
                self.write_all(number, "blob", weights)
            net._forward(index, index)
            if definition.type == "Split" and definition.name not in net_text:  # one that Caffe inserted
                self.latest.update((name, self.latest[definition.bottom[0]]) for name in names)
                continue
            sources = [self.latest[name] for name in definition.bottom]
            tops = [copy_of(blobs[name]) for name in names]
            if not names and definition.type.endswith("Loss"):
                tops = Alone(definition, [self.tops[source] for source in sources], weights).tops()
            self.add_layer(definition.name, definition.type, names, tops)
            if sources and tops and definition.type not in NO_BACKWARD:
                self.differentiable.append((number, definition, sources, weights))
        if self.given:
            raise SystemExit("error: the net has no Input named " + ", ".join(sorted(self.given)))

    def backward(self):
        """Each layer's top diff is the sum of what its readers gave back or, failing that, random."""
        diffs = {}
        for number, definition, sources, weights in reversed(self.differentiable):
            top_diffs = []
            for slot in range(len(definition.top) or 1):
                diff = diffs.pop((number, slot), 0)
                if not (np.any(diff) and np.isfinite(diff).all()):
                    diff = self.random.standard_normal(self.tops[number, slot].shape)
                top_diffs.append(np.asarray(diff, np.float32))
            alone = Alone(definition, [self.tops[source] for source in sources], weights)
            try:
                bottom_diffs, blob_diffs = alone.backward(top_diffs)
            except Exception:
                if definition.type != "Python":
                    raise
                continue  # many have no backward pass
            self.write_all(number, "top_diff", top_diffs)
            self.write_all(number, "blob_diff", blob_diffs)
            for slot, source in enumerate(sources):
                if slot not in discrete_slots(definition):
                    self.write("%d/bottom_diff/%d" % (number, slot), bottom_diffs[slot])
                    diffs[source] = diffs.get(source, 0) + bottom_diffs[slot]

    def describe(self):
        about = {
            "format": FORMAT,
            "maker": ("Caffe " + getattr(caffe, "__version__", "")).strip(),
            "phase": self.arguments.phase,
            "stages": self.arguments.stage,
            "level": self.arguments.level,
            "weights": self.arguments.weights and os.path.basename(self.arguments.weights),
            "layers": self.layers,
        }
        self.write("about", np.frombuffer(json.dumps(about).encode("ascii"), np.uint8))


def main():
    arguments = parse_arguments()
    if arguments.gpu is not None:
        caffe.set_device(arguments.gpu)
        caffe.set_mode_gpu()
    # Older pycaffe takes no keywords.
    state = {"level": arguments.level, "stages": arguments.stage} if arguments.level or arguments.stage else {}
    net = caffe.Net(arguments.net, getattr(caffe, arguments.phase), **state)
    with zipfile.ZipFile(arguments.out, "w", allowZip64=True) as archive:
        recorder = Recorder(arguments, archive)
        if arguments.weights:
            net.copy_from(arguments.weights)
        else:
            draw_weights(net, recorder.random)
        recorder.forward(net)
        if not arguments.no_gradients:
            recorder.backward()
        recorder.describe()  # last, so that a dump that was cut short is never taken for a whole one


if __name__ == "__main__":
    main()
