"""The paper's six nets: every blob and every gradient within 1e-4 of real Caffe, with dropout off."""

from pathlib import Path

import numpy as np
import pytest

from caffe_repro.net.reading import read_plan
from caffe_repro.verify.comparison import compare
from caffe_repro.verify.dump import Dump
from caffe_repro.verify.layers import Trial, dump_with_caffe, verify_layers
from caffe_repro.vgg.configs import CONFIGS, file_stem
from caffe_repro.vgg.nets import deploy_net_text, train_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.small_nets import seeded_net


def write_net(text):
    Path("net.prototxt").write_text(text)
    return "net.prototxt"


def assert_within_tolerance(comparison, plan):
    assert max(map(comparison.worst, ("end to end", "forward", "gradient"))) < 1e-4
    kinds = [measure.kind for layer in comparison.layers for measure in layer.measures]
    assert kinds.count("blob_diff") == len(plan.params)
    assert kinds.count("top") == len(plan.layers) - 1


@pytest.mark.parametrize("config", CONFIGS)
def test_narrow_nets(from_caffe, config):
    """Small enough to record."""
    text = train_net_text(Variant(config, classes=6, crop=17, width=1 / 64, batch_size=1))
    path, net = write_net(text), seeded_net(text)
    net.save("net.caffemodel")

    def dump(caffe):
        with np.load(dump_with_caffe(path, "net.caffemodel", Trial(), caffe.scratch)) as arrays:
            return dict(arrays)

    params = [param.detach().numpy() for param in net.param_list]
    comparison = compare(net.plan, Dump.from_arrays(from_caffe(file_stem(config), dump)), params)
    assert_within_tolerance(comparison, net.plan)


@pytest.mark.parametrize("config", CONFIGS)
def test_slim_nets(caffe, config):
    path = write_net(deploy_net_text(Variant(config, classes=10, crop=49, width=1 / 8)))
    assert_within_tolerance(verify_layers(path, None, "caffe", Trial(batch_size=2)), read_plan(path))


def test_at_full_size(caffe):
    path = write_net(train_net_text(Variant("A-LRN", batch_size=1)))
    assert_within_tolerance(verify_layers(path, None, "caffe"), read_plan(path))


@pytest.mark.parametrize("config", ["A", "B", "D", "E"])
@pytest.mark.parametrize("net_text", [train_net_text, deploy_net_text])
def test_against_torchvision(config, net_text):
    path = write_net(net_text(Variant(config, classes=10, crop=32, width=1 / 16)))
    assert_within_tolerance(verify_layers(path, None, "torchvision", Trial(batch_size=2)), read_plan(path))
