import numpy as np
import pytest
import torch

from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from tests.support.small_nets import inputs_text, layer_text

FILLERS = [
    "value: 0.5",
    'type: "uniform" min: -1 max: 3',
    'type: "gaussian" mean: 1 std: 0.2',
    'type: "gaussian" sparse: 25',
    'type: "positive_unitball"',
    'type: "bilinear"',
    *(
        f'type: "{name}" variance_norm: {fan}'
        for name in ("xavier", "msra")
        for fan in ("FAN_IN", "FAN_OUT", "AVERAGE")
    ),
]
QUANTILES = [5, 25, 50, 75, 95]


def test_blobs_start_as_in_caffe(from_caffe):
    text = inputs_text(x=(1, 30, 4, 4))
    for number, filler in enumerate(FILLERS):
        options = f"convolution_param {{ num_output: 90 kernel_size: 4 weight_filler {{ {filler} }} }}"
        text += "".join(layer_text(kind, options, tops=f"{kind}{number}") for kind in ("Convolution", "Deconvolution"))
    text += layer_text("Scale", "scale_param { bias_term: true }", tops="scale")
    text += "".join(layer_text(kind, tops=kind) for kind in ("PReLU", "Bias", "BatchNorm"))

    def quantiles(caffe):
        (caffe.scratch / "net.prototxt").write_text(text)
        return caffe.script(f"""
            caffe.set_random_seed(1)
            net = caffe.Net("net.prototxt", caffe.TEST)
            out["all"] = [np.percentile(blob.data, {QUANTILES}) for blobs in net.params.values() for blob in blobs]
        """)

    torch.manual_seed(0)
    net = Net(read_plan(parse_net(text)))
    for (name, blob), theirs in zip(net.named_parameters(), from_caffe("fillers", quantiles)["all"], strict=True):
        ours = np.percentile(blob.detach(), QUANTILES)
        assert ours == pytest.approx(theirs, abs=0.06 * np.ptp(theirs) + 1e-7), name


def test_bilinear_follows_master():
    options = 'convolution_param { num_output: 1 kernel_size: 3 weight_filler { type: "bilinear" } }'
    net = Net(read_plan(parse_net(inputs_text(x=(1, 1, 2, 2)) + layer_text("Deconvolution", options))))
    assert net.params["y"][0][0, 0, 1].tolist() == [0.5, 1, 0.5]
