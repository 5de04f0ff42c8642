"""Which layers go to the convolution kernels, and what those are given. Their emulation stands in for them."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from caffe_repro import CaffeReproError, load_net
from caffe_repro.data.augment import Crops
from caffe_repro.evaluate.model import load_model
from caffe_repro.fast import opt_in
from caffe_repro.net import patterns
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.fused import RELU, block, write_stacked_run
from tests.support.oracle import relative_error
from tools import fp8_emulation

pytest.importorskip("triton")

WHOLE_NET_TOLERANCE = 0.2  # of the largest class score, after up to 15 layers of FP8 with random weights


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(opt_in, "runs_convolution_kernels", lambda device: True)
    monkeypatch.setattr(patterns, "_TILE_CHANNELS", 8)
    with patch("caffe_repro.fast.kernels.stack.run", side_effect=fp8_emulation.run) as spy:
        yield spy


def write_net(config, width=0.125):
    Path("net.prototxt").write_text(deploy_net_text(Variant(config, classes=10, crop=32, width=width)))
    net = load_net("net.prototxt")
    torch.manual_seed(0)
    for weight, _ in net.params.values():
        torch.nn.init.kaiming_normal_(weight)
    net.save("net.caffemodel")


def models(device="cpu"):
    return [load_model("net.prototxt", "net.caffemodel", torch.device(device), name) for name in ("fp8", "fp32")]


@pytest.mark.parametrize(
    ("config", "lengths"), [("A", [8]), ("A-LRN", [1, 7]), ("B", [10]), ("C", [13]), ("D", [13]), ("E", [16])]
)
def test_whole_nets(emulated, config, lengths):
    write_net(config)
    x = 60 * torch.randn(7, 3, 32, 32)
    assert relative_error(*(model.net(x)["fc8"] for model in models())) < WHOLE_NET_TOLERANCE
    assert [len(call.args[2]) for call in emulated.call_args_list] == lengths


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["A", "A-LRN", "B", "C", "D", "E"])
def test_whole_nets_on_a_gpu(config):
    write_net(config, width=1)
    x = 60 * torch.randn(250, 3, 32, 32)
    assert relative_error(*(model.net(x)["fc8"] for model in models("cuda:0"))) < WHOLE_NET_TOLERANCE


def test_dense_evaluation_clears_the_padding_between_blocks(emulated):
    write_net("B")
    fp8, _ = models()
    batch, sizes = 60 * torch.randn(2, 3, 64, 96), [(64, 96), (37, 45)]
    alone = fp8.dense_net.averaged(batch[1:, :, :37, :45].clone(), sizes[1:])
    assert relative_error(fp8.dense_net.averaged(batch, sizes)[1:], alone) < 3e-2
    assert {len(call.args[2]) for call in emulated.call_args_list} == {1}


def test_in_bf16_only_the_first_layer_goes_and_it_gets_the_loaders_bytes(emulated, monkeypatch, cli):
    write_stacked_run(max_iter=1)
    train = ("train-from-prototxt", "solver.prototxt", "--precision", "bf16", "--force")
    cli(*train)
    assert not emulated.called
    monkeypatch.setenv("CAFFE_REPRO_TRITON", "1")
    cli(*train)
    ((x, _, pools),) = (call.args for call in emulated.call_args_list)
    assert (type(x), x.pixels.dtype, pools) == (Crops, torch.uint8, [False])


@pytest.mark.parametrize(
    "file",
    [
        block(64, 64),
        block(64, 72, RELU),
        block(32, 64, RELU),
        *(block(128, 128, RELU, f"kernel_size: 3 {more}") for more in ("", "pad: 1 stride: 2", "pad: 1 group: 2")),
    ],
)
def test_what_does_not_match_is_never_passed_off_as_fp8(monkeypatch, file):
    monkeypatch.setattr(opt_in, "runs_convolution_kernels", lambda device: True)
    with pytest.raises(CaffeReproError, match="none of its layers can run in fp8"):
        load_net(file, precision="fp8")


def test_a_value_that_something_else_reads_ends_a_stack():
    text = deploy_net_text(Variant("A")) + 'layer { name: "also" type: "TanH" bottom: "pool2" top: "t" }'
    plan = read_plan(parse_net(text))
    assert [len(stack) for stack in patterns.convolution_stacks(plan, plan.graph.outputs)] == [2, 6]


def test_inspect_shows_which_is_which(cli):
    cli("gen-prototxt", "--config", "A", "--width", 0.25)
    fp8 = json.loads(cli("inspect", "vgg_a_deploy.prototxt", "--json").out)["fp8"]
    assert fp8 == ["conv3_2", "conv4_1", "conv4_2", "conv5_1", "conv5_2"]
