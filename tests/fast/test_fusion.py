"""Every fused path against the reference net, on outputs and gradients."""

import json
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caffe_repro import load_net
from caffe_repro.fast import products, winograd
from caffe_repro.fast.conv_block import ConvBlock
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.configs import CONFIGS
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.fused import POOL, RELU, TOLERANCE, block, reference_of, worst_error
from tests.support.oracle import relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _winograd_even_where_it_does_not_pay(monkeypatch):
    for threshold in ("_FEWEST_MULTIPLICATIONS", "_FEWEST_MULTIPLICATIONS_PER_GRID"):
        monkeypatch.setattr(winograd, threshold, 0)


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


@given(
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2, 3, 4]),
    st.booleans(),
    st.integers(14, 40),
    st.integers(14, 40),
    st.sampled_from(["", RELU, RELU + POOL]),
)
def test_winograd_with_any_dilation_and_with_or_without_padding(batch, dilation, is_padded, rows, columns, following):
    pad = dilation * is_padded
    file = block(64, 66, following, f"kernel_size: 3 pad: {pad} dilation: {dilation}")
    shape = (batch, 64, *(side + 2 * (dilation - pad) for side in (rows, columns)))
    with (
        patch.object(winograd, "_LEAST_FULL_TILES", 0),
        patch.object(winograd, "_BLOCK_FLOATS_PER_THREAD", 1),  # so that images are cut into strips
        patch.object(winograd, "filter_gradient", wraps=winograd.filter_gradient) as spy,
    ):
        assert worst_error(file, shape) < TOLERANCE["fp32"]
    assert spy.called == torch.backends.mkl.is_available()


@pytest.mark.parametrize(
    "options", ["pad: 2", "pad: [1, 0]", "pad: 1 dilation: 2", "dilation: [1, 2]", "pad: 12 dilation: 12", "group: 2"]
)
def test_spacings_that_winograd_does_not_take(options):
    with patch.object(winograd, "convolve") as spy:
        file = block(128, 128, RELU, f"kernel_size: 3 {options}")
        assert worst_error(file, (1, 128, 20, 20)) < TOLERANCE["fp32"]
    assert not spy.called


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "shape"), [("fp32", (250, 64, 7, 8)), ("fp32", (1, 64, 130, 171)), ("bf16", (7, 16, 9, 12))]
)
def test_many_images_strips_of_one_and_bf16(device, precision, shape):
    assert worst_error(block(shape[1], 64, RELU + POOL), shape, device, precision) < TOLERANCE[precision]


def test_a_convolution_that_is_mostly_weights(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_WEIGHTS", 1)
    assert worst_error(block(5, 6, RELU, "kernel_size: [3, 2] stride: [1, 2]"), (2, 5, 7, 9)) < TOLERANCE["fp32"]


@pytest.mark.parametrize(
    ("route", "shape", "outputs"),
    [
        ("direct", (2, 1, 9, 8), 5),
        ("product", (1, 96, 2, 3), 96),
        ("winograd", (7, 64, 7, 9), 64),
        ("library", (9, 1, 40, 41), 32),
    ],
)
def test_each_route(route, shape, outputs):
    with patch.object(ConvBlock, "_choose_route", autospec=True, side_effect=ConvBlock._choose_route) as spy:
        assert worst_error(block(shape[1], outputs, RELU + POOL), shape) < TOLERANCE["fp32"]
    assert ConvBlock._choose_route(*spy.call_args.args) == route


@pytest.mark.parametrize("options", ["num_output: 1024", "num_output: 1025 bias_term: false"])
@pytest.mark.parametrize("batch", [1, 7, 250])
def test_a_large_inner_product(batch, options):
    file = parse_net(f"""input: "x" input_shape {{ dim: [1, 16, 8, 8] }}
        layer {{ name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param {{
            {options} weight_filler {{ type: "msra" }} bias_filler {{ type: "gaussian" }} }} }} {RELU}""")
    assert worst_error(file, (batch, 16, 8, 8)) < TOLERANCE["fp32"]


def test_a_large_inner_product_that_shares_its_weights_in_another_shape():
    shared = 'param { name: "w" share_mode: PERMISSIVE } inner_product_param { weight_filler { type: "msra" }'
    file = parse_net(f"""input: "x" input_shape {{ dim: [1, 512] }}
        layer {{ name: "down" type: "InnerProduct" bottom: "x" top: "h" {shared} num_output: 128 }} }}
        layer {{ name: "up" type: "InnerProduct" bottom: "h" top: "y" {shared} num_output: 512 }} }}""")
    assert worst_error(file, (7, 512)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_large_recurrent_layer(kind):
    options = '{ num_output: 256 weight_filler { type: "xavier" } bias_filler { type: "gaussian" } }'
    file = parse_net(f"""input: ["x", "on"] input_shape {{ dim: [3, 7, 256] }} input_shape {{ dim: [3, 7] }}
        layer {{ name: "r" type: "{kind}" bottom: ["x", "on"] top: "h" recurrent_param {options} }}
        layer {{ name: "fc" type: "InnerProduct" bottom: "h" top: "y"
            inner_product_param {options.replace("256", "256 axis: 2")} }}""")
    fast, x, results = load_net(file), torch.randn(3, 7, 256, requires_grad=True), []
    for net in (fast, reference_of(fast, file)):
        with patch.object(products, "affine", wraps=products.affine) as spy:
            y = net(x=x, on=torch.ones(3, 7))["y"]
        assert spy.called == (net is fast)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *net.param_list])])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < TOLERANCE["fp32"]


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
    with patch.object(winograd, "convolve", wraps=winograd.convolve) as spy:
        net(x)
    assert spy.called == torch.backends.mkl.is_available()
    edit(net.param_list[0])
    assert relative_error(net(x)["y"], reference_of(net, file)(x)["y"]) < TOLERANCE["fp32"]


@pytest.mark.parametrize("following", [RELU, RELU + POOL])
@pytest.mark.parametrize("spacing", ["pad: 1", "pad: 0", "pad: 2 dilation: 2"])
def test_a_blank_background_stays_exactly_zero_and_passes_no_gradient(spacing, following):
    file, x = block(64, 64, following, f"kernel_size: 3 {spacing}"), torch.zeros(2, 64, 20, 20)
    x[:, :, 5:7, 9] = torch.randn(2, 64, 2)
    fast = load_net(file)
    fast.param_list[1].data.zero_()
    results = []
    for net in (fast, reference_of(fast, file)):
        (top,) = net(x.requires_grad_()).values()
        with torch.no_grad():
            (inferred,) = net(x).values()
        results.append([top, inferred, *torch.autograd.grad(top.sum(), [x, net.param_list[1]])])
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < TOLERANCE["fp32"]
        assert torch.equal(ours == 0, theirs == 0)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_strided_1x1_convolution_of_pixels_goes_backward(channels):
    """In channels-last memory, which loaders give, torch would corrupt the heap."""
    file, x = (
        block(channels, 64, RELU, "kernel_size: 1 stride: 2"),
        torch.randn(8, 32, 32, channels).permute(0, 3, 1, 2),
    )
    net = load_net(file)
    (weight, bias), tops = net.param_list, [net(x)["y"], reference_of(net, file)(x)["y"]]
    plain = torch.einsum("nchw,kc->nkhw", x[:, :, ::2, ::2], weight.flatten(1)).add(bias[:, None, None]).relu()
    tops[1].square().sum().backward()
    ours, theirs = (torch.autograd.grad(top.square().sum(), weight)[0] for top in (tops[0], plain))
    assert relative_error(ours, theirs) < TOLERANCE["fp32"]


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
