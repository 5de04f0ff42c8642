"""Every fused path against the reference net, on outputs and gradients."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caffe_repro import load_net
from caffe_repro.fast import unfolded, winograd
from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.configs import CONFIGS
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.oracle import relative_error

TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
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


@given(
    st.sampled_from([1, 2, 7]),
    st.sampled_from([3, 64, 70]),
    st.integers(2, 30),
    st.integers(2, 30),
    st.sampled_from(["", RELU, RELU + POOL]),
    st.sampled_from(
        ["kernel_size: 3 pad: 1", "kernel_size: 3 pad: 1 bias_term: false", "kernel_size: 5 pad: 3 stride: 2"]
    ),
)
def test_any_shape(batch, channels, height, width, following, options):
    assert worst_error(block(channels, 66, following, options), (batch, channels, height, width)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "shape"), [("fp32", (250, 64, 7, 8)), ("fp32", (1, 64, 130, 171)), ("bf16", (7, 16, 9, 12))]
)
def test_many_images_strips_of_one_and_bf16(device, precision, shape):
    assert worst_error(block(shape[1], 64, RELU + POOL), shape, device, precision) < TOLERANCE[precision]


def test_a_convolution_that_is_mostly_weights(monkeypatch):
    monkeypatch.setattr(unfolded, "_FEWEST_WEIGHTS", 1)
    assert worst_error(block(5, 6, RELU, "kernel_size: [3, 2] stride: [1, 2]"), (2, 5, 7, 9)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("config", CONFIGS)
def test_whole_nets(config, device):
    file = parse_net(deploy_net_text(Variant(config, classes=10, crop=57, width=0.25)))
    fast = load_net(file, device=device)
    torch.manual_seed(0)
    for weight, _ in fast.params.values():
        torch.nn.init.kaiming_normal_(weight)
    x = torch.randn(7, 3, 57, 57)
    assert relative_error(fast(x)["prob"], reference_of(fast, file)(x)["prob"]) < TOLERANCE["fp32"]


@pytest.mark.parametrize(
    "edit",
    [lambda w: w.data[5, 6, 1, 2].add_(1), lambda w: w.data.copy_(w.flip(1)), lambda w: w.detach().numpy().fill(1)],
)
def test_an_edit_that_torch_does_not_track_is_seen(edit):
    file, x = block(64, 64), torch.randn(1, 64, 16, 16)
    net = load_net(file)
    assert winograd.suits(x, net.param_list[0]) == torch.backends.mkl.is_available()
    net(x)
    edit(net.param_list[0])
    assert relative_error(net(x)["y"], reference_of(net, file)(x)["y"]) < TOLERANCE["fp32"]


def test_torchs_own_transforms_work_on_a_net():
    net, x = load_net(block(64, 64, RELU + POOL)), torch.randn(1, 64, 16, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(net.blobs(x)["z"].sum(), x)
    assert relative_error(torch.func.grad(lambda x: net(x)["z"].sum())(x), expected) < 1e-6


def test_a_value_that_something_else_reads_is_not_fused_away(cli):
    cli("gen-prototxt", "--config", "A-LRN")
    fused = json.loads(cli("inspect", "vgg_a_lrn_deploy.prototxt", "--json").out)["fused"]
    assert fused[:3] == [["conv1_1", "relu1_1"], ["conv2_1", "relu2_1", "pool2"], ["conv3_1", "relu3_1"]]
    assert "conv2_1 + relu2_1 + pool2" in cli("inspect", "vgg_a_lrn_deploy.prototxt", "--fusion").out

    file = block(3, 4, RELU + POOL + 'layer { name: "also" type: "TanH" bottom: "y" top: "t" }')
    net, x = load_net(file), torch.randn(1, 3, 8, 8)
    assert relative_error(net(x)["t"], reference_of(net, file)(x)["t"]) < TOLERANCE["fp32"]
