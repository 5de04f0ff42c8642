"""A faulty layer gets one error that names the file, the line and the layer."""

import numpy as np
import pytest

from caffe_repro.errors import CaffeReproError
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from tests.support.small_nets import inputs_text, layer_text, seeded_net

INPUTS = inputs_text(x=(2, 4, 6, 6), small=(2, 4, 3, 3), flat=(2, 3), labels=(2,))
FAULTS = [
    ("ArgMax", "x", "argmax_param { axis: 1 top_k: 5 }", "only 4 values"),
    ("BatchNorm", "labels", "", "2 or more axes"),
    ("BatchReindex", "x flat", "", "must have one axis"),
    ("Bias", "x flat", "", "must agree from axis 1"),
    ("Clip", "x", "clip_param { min: 1 }", "both min and max"),
    ("Clip", "x", "clip_param { min: 1 max: 0 }", "min is above max"),
    ("Concat", "x small", "", "agree on every axis but 1"),
    ("Concat", "x", "concat_param { axis: 1 concat_dim: 1 }", "old name"),
    ("ContrastiveLoss", "flat flat flat", "", "one for each pair"),
    ("Convolution", "x", "convolution_param { num_output: 3 kernel_size: 1 group: 2 }", "group 2 must divide"),
    ("Convolution", "x", "convolution_param { num_output: 1 kernel_size: 8 }", "8x8 kernel does not fit"),
    ("Crop", "x small", "crop_param { offset: 4 }", "at offset 4 does not fit"),
    ("Crop", "x small", "crop_param { offset: [0, 0, 0] }", "3 offsets for 2"),
    ("Deconvolution", "x", "convolution_param { num_output: 1 kernel_size: 1 pad: 3 }", "leaves nothing"),
    ("DummyData", "", "", r"0 shape values for 1 top\b"),
    ("DummyData", "", 'dummy_data_param { shape {} data_filler { type: "gauss" } }', "unknown filler"),
    ("Eltwise", "x small", "", r'"x" \(2x4x6x6\) and "small" \(2x4x3x3\)'),
    ("Eltwise", "x x", "eltwise_param { coeff: 1 }", "1 coeff value for 2"),
    ("Eltwise", "x x", "eltwise_param { operation: PROD coeff: [1, 1] }", "PROD"),
    ("Embed", "labels", "embed_param { num_output: 2 }", "input_dim is missing"),
    ("EuclideanLoss", "x small", "", "same number of rows and of values"),
    ("Exp", "x", "exp_param { base: 0 }", "base must be positive"),
    ("Filter", "x flat", "", "one value a row"),
    ("Flatten", "x", "flatten_param { axis: 2 end_axis: 1 }", "comes before"),
    ("HingeLoss", "x flat", "", "one label per position"),
    ("InfogainLoss", "flat labels", "", "no matrix"),
    ("LSTM", "x labels", "recurrent_param { num_output: 2 }", "must have shape 2x4"),
    ("LSTM", "flat flat", "recurrent_param { num_output: 2 expose_hidden: true }", "takes 4 bottoms"),
    ("Log", "x", "log_param { base: 1 }", "base 1"),
    ("MVN", "x x", "", "takes 1 bottom"),
    ("Pooling", "x", "pooling_param { pool: STOCHASTIC kernel_size: 3 pad: 1 }", "cannot be padded"),
    ("Pooling", "x", "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }", "disagree"),
    ("Reduction", "x", "reduction_param { axis: 4 }", "axis 4 does not exist"),
    ("Reshape", "x", "reshape_param { shape { dim: [5, -1] } }", "cannot take the shape"),
    ("Reshape", "x", "reshape_param { shape { dim: [-1, -1] } }", "once"),
    ("Reshape", "flat", "reshape_param { shape { dim: [0, 0, 0] } }", "no axis to copy"),
    ("SPP", "small", "spp_param { pyramid_height: 3 }", "4x4 bins"),
    ("Scale", "x", "scale_param { num_axes: 4 }", "num_axes 4 does not fit"),
    ("Slice", "x", "slice_param { slice_point: 2 }", r"1 slice point for 1 top\b"),
    ("Tile", "x", "", "tiles is missing"),
]


@pytest.mark.parametrize(("type_name", "bottoms", "options", "message"), FAULTS)
def test_faulty_options(type_name, bottoms, options, message):
    with pytest.raises(CaffeReproError, match=message) as caught:
        read_plan(parse_net(INPUTS + layer_text(type_name, options, bottoms), "net.prototxt"))
    assert str(caught.value).startswith(f'net.prototxt:5: layer "y" ({type_name})')


@pytest.mark.parametrize("wrong", [3, -1])
@pytest.mark.parametrize(
    ("type_name", "bottoms", "options"),
    [
        *(
            (name, "flat labels", "")
            for name in ("SoftmaxWithLoss", "Accuracy", "HingeLoss", "MultinomialLogisticLoss")
        ),
        ("BatchReindex", "flat labels", ""),
        ("InfogainLoss", "flat labels matrix", ""),
        ("Embed", "labels", "embed_param { num_output: 2 input_dim: 3 }"),
    ],
)
def test_an_index_out_of_range(type_name, bottoms, options, wrong):
    net = seeded_net(inputs_text(flat=(3, 3), labels=(3,), matrix=(3, 3)) + layer_text(type_name, options, bottoms))
    with pytest.raises(CaffeReproError, match=f"{wrong} is outside the .*, 0 to 2"):
        net(flat=np.ones((3, 3)), labels=[0, wrong, 1], matrix=np.eye(3))
