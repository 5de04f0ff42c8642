"""Apart from test_fusion.py, which lowers these thresholds."""

import pytest
import torch

from caffe_repro import load_net
from caffe_repro.fast import winograd
from tests.support.fused import block


@pytest.mark.parametrize(
    ("channels", "side", "spacing", "pays"),
    [
        (512, 14, "pad: 1", True),  # VGG's conv5
        (512, 41, "pad: 2 dilation: 2", True),  # DeepLab's
        (128, 30, "pad: 0", True),
        (64, 16, "pad: 1", False),
        (128, 64, "pad: 16 dilation: 16", False),
    ],
)
def test_winograd_is_kept_for_layers_that_repay_its_transforms(channels, side, spacing, pays):
    net = load_net(block(channels, channels, options=f"kernel_size: 3 {spacing}"))
    x, geometry = torch.empty(1, channels, side, side), net.plan.layers[-1].layer.geometry
    assert winograd.suits(x, net.param_list[0], geometry) == (pays and torch.backends.mkl.is_available())
