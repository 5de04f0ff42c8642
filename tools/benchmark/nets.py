"""The forward pass of any deploy nets on the CPU, beside real Caffe. CAFFE_PYTHON must be set.

    python tools/benchmark/nets.py --batch 1 NET.prototxt ...

This file is also what runs in Caffe's interpreter, so it stays valid Python 3.6.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import numpy as np


def best_seconds(forward):
    forward()
    times = []
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 200):
        start = time.perf_counter()
        forward()
        times.append(time.perf_counter() - start)
    return min(times)


def in_caffe(path, shapes):
    import caffe

    net = caffe.Net(path, caffe.TEST)
    for name, shape in json.loads(shapes).items():
        net.blobs[name].reshape(*shape)
    print(best_seconds(net.forward))


def compare(path, batch):
    import torch

    import caffe_repro

    net = caffe_repro.load_net(path)
    declared = {name: net.plan.shapes[value] for name, value in net.plan.inputs.items()}
    is_recurrent = any(node.type in ("LSTM", "RNN") for node in net.plan.graph.nodes)  # its first axis is time
    shapes = {name: shape if is_recurrent else (batch, *shape[1:]) for name, shape in declared.items()}
    inputs = {name: torch.from_numpy(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
    with torch.no_grad():
        ours = best_seconds(lambda: net(**inputs))
    command = [os.environ["CAFFE_PYTHON"], __file__, "--in-caffe", path, json.dumps(shapes)]
    return ours, float(subprocess.check_output(command, stderr=subprocess.DEVNULL))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-caffe"]:
        sys.exit(in_caffe(*sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("nets", nargs="+")
    options = parser.parse_args()
    for path in options.nets:
        ours, theirs = compare(path, options.batch)
        print(
            f"{path[-44:]:44} {ours * 1e3:9.2f} ms   Caffe {theirs * 1e3:9.2f} ms   {theirs / ours:5.2f}x", flush=True
        )
