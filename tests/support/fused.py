"""One convolution block on the fast path against the reference net."""

from pathlib import Path

import torch

from caffe_repro import load_net
from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from tests.support.oracle import relative_error
from tests.support.training import write_data, write_initial_weights, write_solver

TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2, "fp8": 0.1}
RELU = 'layer { name: "relu" type: "ReLU" bottom: "y" top: "y" }'
POOL = 'layer { name: "pool" type: "Pooling" bottom: "y" top: "z" pooling_param { kernel_size: 2 stride: 2 } }'


def block(channels, outputs, following="", options="kernel_size: 3 pad: 1"):
    return parse_net(f"""input: "x" input_shape {{ dim: [1, {channels}, 12, 12] }}
        layer {{ name: "conv" type: "Convolution" bottom: "x" top: "y" convolution_param {{
            num_output: {outputs} {options} weight_filler {{ type: "msra" }} bias_filler {{ type: "gaussian" }} }} }}
        {following}""")


def reference_of(net, file):
    reference = Net(read_plan(file))
    reference.load_state_dict(net.state_dict())
    return reference


def worst_error(file, shape, device="cpu", precision="fp32", of_input=True):
    torch.manual_seed(0)
    fast = load_net(file, device=device, precision=precision)
    reference, x = reference_of(fast, file), torch.randn(shape, requires_grad=of_input)
    # The gradient is seeded only where rounding cannot flip a ReLU or change which value is the maximum.
    margin, blobs = 3 * TOLERANCE[precision], reference.blobs(x)
    is_clear = blobs["y"].abs() > margin
    if "z" in blobs:
        even = torch.nn.functional.pad(blobs["y"], (0, blobs["y"].shape[3] % 2, 0, blobs["y"].shape[2] % 2))
        best = even.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4).topk(2).values
        is_clear = best[..., 0] - best[..., 1] > margin
    seed = torch.randn(is_clear.shape) * is_clear

    results = []
    for net in (fast, reference):
        (top,) = net(x).values()
        with torch.no_grad():
            (inferred,) = net(x).values()
        results.append([top, inferred, *torch.autograd.grad(top, [x] * of_input + net.param_list, seed.to(top.device))])
    return max(relative_error(ours, theirs) for ours, theirs in zip(*results, strict=True))


def write_stacked_run(**settings):
    """Data, weights, a solver and a net of three convolutions, tiny enough for Triton's interpreter."""
    layers = "".join(
        f"""layer {{ name: "conv{n}" type: "Convolution" bottom: "{bottom}" top: "y{n}"
            convolution_param {{ num_output: 64 {shape} weight_filler {{ type: "msra" }} }} }}
        layer {{ name: "relu{n}" type: "ReLU" bottom: "y{n}" top: "y{n}" }}"""
        for n, bottom, shape in [
            (1, "data", "kernel_size: 3 pad: 1"),
            (2, "y1", "kernel_size: 1"),
            (3, "y2", "kernel_size: 1"),
        ]
    )
    Path("net.prototxt").write_text(f"""
        layer {{ name: "data" type: "Data" top: "data" top: "label"
            transform_param {{ crop_size: 2 mirror: true mean_value: 120 scale: 0.02 }}
            data_param {{ source: "train_lmdb" batch_size: 16
                #@ global_batch: true
        }} }}
        {layers} {POOL.replace('"y"', '"y3"')}
        layer {{ name: "fc" type: "InnerProduct" bottom: "z" top: "fc"
            inner_product_param {{ num_output: 4 weight_filler {{ type: "xavier" }} }} }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }}""")
    write_data()
    write_solver(**settings)
    write_initial_weights()
