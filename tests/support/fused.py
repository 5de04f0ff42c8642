"""One convolution block on the fast path against the reference net."""

import torch

from caffe_repro import load_net
from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from tests.support.oracle import relative_error

TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2}
RELU = 'layer { name: "relu" type: "ReLU" bottom: "y" top: "y" }'
POOL = 'layer { name: "pool" type: "Pooling" bottom: "y" top: "z" pooling_param { kernel_size: 2 stride: 2 } }'


def block(channels, outputs, following="", options="kernel_size: 3 pad: 1"):
    return parse_net(f"""input: "x" input_shape {{ dim: [1, {channels}, 8, 8] }}
        layer {{ name: "conv" type: "Convolution" bottom: "x" top: "y" convolution_param {{
            num_output: {outputs} {options} weight_filler {{ type: "msra" }} bias_filler {{ type: "gaussian" }} }} }}
        {following}""")


def reference_of(net, file):
    reference = Net(read_plan(file))
    reference.load_state_dict(net.state_dict())
    return reference


def worst_error(file, shape, device="cpu", precision="fp32"):
    torch.manual_seed(0)
    fast = load_net(file, device=device, precision=precision)
    reference, x = reference_of(fast, file), torch.randn(shape, requires_grad=True)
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
        results.append([top, inferred, *torch.autograd.grad(top, [x, *net.param_list], seed.to(top.device))])
    return max(relative_error(ours, theirs) for ours, theirs in zip(*results, strict=True))
