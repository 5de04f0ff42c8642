"""The forward pass of any nets on the CPU, beside real Caffe. CAFFE_PYTHON must be set.

    python tools/benchmark/nets.py NET.prototxt ...

Each runs at batch 1, and at the largest batch up to 32 whose weights and blobs fit in 4 GB in Caffe. Data layers
become inputs. This file is also what runs in Caffe's interpreter, so it stays valid Python 3.6.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LARGEST_BATCH, MEMORY = 32, 4e9
# What the data would give, for nets whose files do not say; by a word in the file's name.
SAMPLES = {"siamese": (2, 28, 28), "mnist": (1, 28, 28), "lenet_": (1, 28, 28), "cifar": (3, 32, 32), "hdf5": (4,)}


def best_seconds(forward):
    times = []
    while len(times) < 2 or (sum(times) < 1 and len(times) < 500):
        start = time.perf_counter()
        forward()
        times.append(time.perf_counter() - start)
    return min(times)


def inputs_for(shapes):
    """Vectors are taken for labels."""
    random = np.random.RandomState(0)
    return {name: random.uniform(0, len(shape) > 1, shape).astype(np.float32) for name, shape in shapes.items()}


def time_pycaffe(caffe, path):
    net = caffe.Net(path, caffe.TEST)
    inputs = inputs_for({name: tuple(net.blobs[name].shape) for name in net.inputs})
    return best_seconds(lambda: net.forward(**inputs))


def with_inputs(path, batch):
    """The TEST net as a message that starts with one Input layer, and whose weights are neither 0 nor huge."""
    from caffe_repro.layers.registry import LAYER_TYPES
    from caffe_repro.layers.sources import Source
    from caffe_repro.net.reading import read_graph
    from caffe_repro.proto import schema

    graph, shapes, layers = read_graph(path, "TEST", ["test-on-test"]), {}, []
    is_recurrent = any(node.type in ("LSTM", "RNN") for node in graph.nodes)  # a sequence has its batch second
    for node in graph.nodes:
        layer, names = schema.copy_of(node.definition), list(node.definition.top)
        if node.type == "Input":
            shapes.update(zip(names, (list(shape.dim) for shape in layer.input_param.shape), strict=True))
        elif issubclass(LAYER_TYPES[node.type], Source):
            crop = layer.transform_param.crop_size
            sample = (3, crop, crop) if crop else next(shape for word, shape in SAMPLES.items() if word in path)
            shapes.update(zip(names, ([1, *sample], [1]), strict=False))
        else:
            layers.append(layer)
            for rule in ("include", "exclude"):
                layer.ClearField(rule)
            for field in ("convolution_param", "inner_product_param"):
                if layer.HasField(field):
                    getattr(layer, field).weight_filler.CopyFrom(schema.FillerParameter(type="xavier"))
    for shape in shapes.values():
        shape[int(is_recurrent and shape[0] == 1)] = batch
    first = {
        "name": "inputs",
        "type": "Input",
        "top": shapes,
        "input_param": {"shape": [{"dim": s} for s in shapes.values()]},
    }
    return schema.NetParameter(layer=[schema.LayerParameter(**first), *layers])


def compare(path, batch, interface):
    import torch

    import caffe_repro

    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        print(with_inputs(path, batch), file=file, flush=True)
        command = [os.environ["CAFFE_PYTHON"], __file__, "--in-caffe", file.name]
        theirs = float(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        if interface == "pycaffe":
            import caffe_repro.pycaffe as caffe

            return time_pycaffe(caffe, file.name), theirs
        net = caffe_repro.load_net(file.name)
    arrays = inputs_for({name: net.plan.shapes[value] for name, value in net.plan.inputs.items()})
    inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with torch.no_grad():
        return best_seconds(lambda: net(**inputs)), theirs


def largest_batch(path):
    from caffe_repro.net.reading import read_plan
    from caffe_repro.proto.prototxt import parse_net

    plan = read_plan(parse_net(str(with_inputs(path, 1))))
    per_sample = sum(math.prod(plan.shapes[value]) for value in plan.graph.blobs.values())
    return max(1, min(LARGEST_BATCH, int((MEMORY / 4 - plan.param_count) / per_sample)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, help="only this one")
    parser.add_argument("--interface", choices=["load_net", "pycaffe"], default="load_net")
    parser.add_argument("nets", nargs="+")
    options = parser.parse_args()
    for path in options.nets:
        for batch in [options.batch] if options.batch else sorted({1, largest_batch(path)}):
            ours, theirs = compare(path, batch, options.interface)
            times = f"{ours * 1e3:10.2f} ms   Caffe {theirs * 1e3:10.2f} ms   {theirs / ours:5.2f}x"
            print(f"{Path(path).stem:32} batch {batch:2} {times}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-caffe"]:
        import caffe

        print(time_pycaffe(caffe, sys.argv[2]))
    else:
        main()
