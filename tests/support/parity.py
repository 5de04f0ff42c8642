"""Runs sketches in real Caffe and here: two forward passes, so that state carries over, then one backward."""

import json
import math

import numpy as np
import torch

from caffe_repro.net.module import Net

TOLERANCE = 1e-4
# Inputs and top diffs are of order 1. A result far below that is what is left after terms cancel,
# such as a bias's gradient under BatchNorm, and holds only their rounding.
SMALLEST_SCALE = 0.1

# One process for each draw, since Caffe aborts on what it refuses.
_IN_CAFFE = """
import json, os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def run(number, draw):
    net = caffe.Net("%d.prototxt" % number, getattr(caffe, draw["phase"]))
    if not draw["refused"]:
        net.copy_from("%d.caffemodel" % number)
    for name, values in draw["inputs"].items():
        net.blobs[name].data[...] = values
    for _ in range(2):
        net._forward(0, len(net.layers) - 1)
    arrays = [np.array(net.blobs[name].data) for name in draw["outputs"]]
    if draw["backward"]:
        net.backward()
    arrays += [getattr(net.params[layer][slot], field) for layer, slot, field in draw["blobs"]]
    packed = [np.hstack([array.ndim, array.shape, array.ravel()]) for array in arrays]
    np.save("%d.npy" % number, np.hstack([[len(arrays)]] + packed).astype(np.float32))

for number, draw in enumerate(json.load(open("draws.json"))):
    if os.fork() == 0:
        try:
            os.dup2(os.open("%d.log" % number, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            run(number, draw)
            os._exit(0)
        finally:
            os._exit(1)
    out[draw["name"]] = np.zeros(0, np.float32) if os.wait()[1] else np.load("%d.npy" % number)
"""


def net_of(sketch):
    """With the same weights every time."""
    net, numbers = Net(sketch.plan()), np.random.RandomState(0)
    values = {}
    for index, param in enumerate(net.plan.params):
        if param.owner.name in sketch.parameters:
            values[index] = sketch.parameters[param.owner.name]
        elif param.spec.is_statistic:
            values[index] = numbers.uniform(0.5, 2, param.shape)
        else:
            fan_in = 1 if param.owner.type in ("Scale", "Bias") else math.prod(param.shape[1:])
            values[index] = numbers.standard_normal(param.shape) / math.sqrt(fan_in)
    net.assign({index: np.asarray(array, np.float32) for index, array in values.items()})
    return net


def _compared_blobs(sketch, plan):
    fields = ("data" if param.spec.is_statistic else "diff" for param in plan.params)
    triples = [(param.owner.name, param.position, field) for param, field in zip(plan.params, fields, strict=True)]
    return [triple for triple in triples if sketch.has_backward or triple[2] == "data"]


def in_caffe(sketches, caffe):
    """One packed array for each sketch; an empty one if Caffe aborted."""
    draws = []
    for number, sketch in enumerate(sketches):
        (caffe.scratch / f"{number}.prototxt").write_text(sketch.text)
        inputs = {name: values.tolist() for name, values in sketch.inputs.items()}
        draw = {"name": sketch.seed, "phase": sketch.phase, "inputs": inputs, "refused": bool(sketch.refusal)}
        draws.append(draw | {"outputs": [], "blobs": [], "backward": False})
        if not sketch.refusal:
            net = net_of(sketch)
            net.save(caffe.scratch / f"{number}.caffemodel")
            outputs, blobs = [output.name for output in net.plan.graph.outputs], _compared_blobs(sketch, net.plan)
            draws[-1] |= {"outputs": outputs, "blobs": blobs, "backward": sketch.has_backward}
    (caffe.scratch / "draws.json").write_text(json.dumps(draws))
    return caffe.script(_IN_CAFFE)


def _unpacked(packed):
    arrays, rest = [], packed[1:]
    for _ in range(int(packed[0])):
        axes = int(rest[0])
        shape = tuple(map(int, rest[1 : 1 + axes]))
        values, rest = np.split(rest[1 + axes :], [math.prod(shape)])
        arrays.append(values.reshape(shape))
    return arrays


def our_results(sketch, device="cpu"):
    net = net_of(sketch).to(device)
    for _ in range(2):
        loss, outputs = net.loss_and_outputs(sketch.inputs)
    if loss.requires_grad:
        loss.backward()
    for output in net.plan.graph.outputs:
        is_filtered = any(node.type == "Filter" for node in net.plan.graph.nodes)
        assert is_filtered or outputs[output.name].shape == net.plan.shapes[output], f"planned shape of {output.name}"
    for layer, slot, field in _compared_blobs(sketch, net.plan):
        blob = net.params[layer][slot]
        diff = torch.zeros_like(blob) if blob.grad is None else blob.grad
        outputs[f"{field} of blob {slot} of {layer}"] = blob if field == "data" else diff
    return {name: tensor.detach().cpu().numpy() for name, tensor in outputs.items()}


def faults(sketch, packed, device="cpu"):
    """How our results differ from Caffe's, in words."""
    if sketch.refusal:
        is_departure = "in place" in sketch.refusal.problem
        return [f"Caffe runs what we refuse: {sketch.refusal.problem}"] if packed.size and not is_departure else []
    if not packed.size:
        return ["Caffe aborts on what we run"]
    found = []
    for (name, ours), theirs in zip(our_results(sketch, device).items(), _unpacked(packed), strict=True):
        scale = np.abs(theirs[np.abs(theirs) < 1e38]).max(initial=SMALLEST_SCALE)
        if ours.shape != theirs.shape:
            found.append(f"{name} has shape {ours.shape}, not {theirs.shape}")
        elif not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
            found.append(f"{name} is off by {np.abs(ours - theirs).max() / scale:.1e}")
    return found


def report(sketches, results, device="cpu"):
    """Empty if all agree."""
    found = ((sketch, faults(sketch, results[sketch.seed], device)) for sketch in sketches)
    return "\n".join(f"# {s.seed}, {s.phase}: {'; '.join(problems)}\n{s.text}" for s, problems in found if problems)
