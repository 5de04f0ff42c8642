"""Inference a few images at a time gives what the whole batch would."""

import copy
from unittest.mock import patch

import pytest
import torch

from caffe_repro import load_net
from caffe_repro.fast import pieces
from caffe_repro.proto.prototxt import parse_net
from tests.support.fused import POOL, RELU, TOLERANCE, block, reference_of
from tests.support.oracle import relative_error


def layer(kind, bottoms, top, options=""):
    return f'layer {{ name: "{top}" type: "{kind}" bottom: {bottoms.split()} top: "{top}" {options} }}'


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_VALUES", 3 * 4 * 8 * 8)
    with patch.object(pieces.Piecewise, "run", autospec=True, side_effect=pieces.Piecewise.run) as spy:
        yield spy


@pytest.mark.parametrize(
    ("following", "steps"),
    [
        (RELU + POOL, 1),
        (layer("TanH", "y", "t") + layer("Concat", "t x y", "c") + layer("Sigmoid", "y", "early"), 4),
        (layer("Softmax", "y", "across", "softmax_param { axis: 0 }") + layer("TanH", "across", "t"), 1),
        (layer("TanH", "y", "t") + layer("EuclideanLoss", "t y", "loss"), 2),
        (layer("Concat", "y y", "doubled", "concat_param { axis: 0 }"), 1),
    ],
)
@torch.no_grad()
def test_only_layers_that_treat_images_apart_are_split(runs, following, steps):
    file = block(3, 4, following)
    net = load_net(file)
    for batch in (7, 10):
        x = torch.randn(batch, 3, 8, 8)
        ours, theirs = net(x), reference_of(net, file)(x)
        assert max(relative_error(ours[name], theirs[name]) for name in theirs) < TOLERANCE["fp32"]
    assert [len(call.args[0].head.steps) for call in runs.call_args_list] == [steps, steps]
    assert copy.deepcopy(net)(x).keys() == ours.keys()


@torch.no_grad()
def test_batch_statistics_see_the_whole_batch(runs):
    file = parse_net('input: "x" input_shape { dim: [1, 4, 8, 8] }' + layer("BatchNorm", "x", "y"))
    net, x = load_net(file), torch.randn(7, 4, 8, 8)
    net(x)
    assert relative_error(net.train()(x)["y"], reference_of(net, file).train()(x)["y"]) < TOLERANCE["fp32"]
    assert runs.call_count == 1
