"""In-place work is refused exactly where it changes one of Caffe's forward results."""

import re

import numpy as np
import pytest

from caffe_repro.errors import CaffeReproError
from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, normal, seeded_net

INPUTS = {"x": normal(1, 4, 3, 3), "go": np.ones((1, 4), np.float32), "row": np.zeros(1, np.float32)}
START = inputs_text(**{name: values.shape for name, values in INPUTS.items()})
ONE_STEP = "LSTM a go>h recurrent_param { num_output: 2 }"

# Each layer is "Type bottoms>tops options". The copy `a` of the input is there already, and `y` is compared.
UNSOUND = {
    "sum": ["Eltwise a x>a", "TanH a>y"],
    "maximum": ["TanH x>t", "Eltwise a t>a eltwise_param { operation: MAX }", "TanH a>y"],
    "lrn": ["LRN a>a", "TanH a>y"],
    "pooling": ["Pooling a>a pooling_param { kernel_size: 3 pad: 1 }", "TanH a>y"],
    "one_by_one": ["Convolution a>a convolution_param { num_output: 4 kernel_size: 1 }", "TanH a>y"],
    "inner_product": ["InnerProduct a>a inner_product_param { num_output: 3 axis: 3 }", "TanH a>y"],
    "flatten": ["Flatten a>f", "ReLU f>f", "TanH a>y"],
    "split": ["Split a>b y", "ReLU b>b"],
    "one_concat": ["Concat a>b", "ReLU b>b", "TanH a>y"],
    "one_slice": ["Slice a>b", "ReLU b>b", "TanH a>y"],
    "parameter": ["Parameter >y parameter_param { shape { dim: 3 } }", "Exp y>y"],
    "constant": ["DummyData >y dummy_data_param { shape { dim: 3 } }", "Exp y>y"],
    "lstm": [ONE_STEP, "Exp h>h", "TanH h>y"],
}
SOUND = {
    "read_before": ["Flatten a>f", "TanH a>y", "ReLU f>f"],
    "not_read_again": ["Flatten a>y", "ReLU y>y"],
    "idle_dropout": ["Flatten a>f", "Dropout f>f", "TanH a>y"],
    "product": ["Eltwise a x>a eltwise_param { operation: PROD }", "TanH a>y"],
    "wide_kernel": ["Convolution a>a convolution_param { num_output: 4 kernel_size: 3 pad: 1 }", "TanH a>y"],
}


def net_text(layers):
    text = START
    for number, layer in enumerate(["Power x>a", *layers]):
        type_name, bottoms, tops, options = re.fullmatch(r"(\w+) (.*)>(.*?)( \w+_param .*|)", layer).groups()
        wiring = [f'{side}: "{name}"' for side, names in (("bottom", bottoms), ("top", tops)) for name in names.split()]
        text += f'layer {{ name: "layer{number}" type: "{type_name}" {" ".join(wiring)}{options} }}\n'
    return text


def test_refusals_match_caffe(from_caffe, monkeypatch):
    texts = {name: net_text(layers) for name, layers in (UNSOUND | SOUND).items()}
    for name, text in texts.items():
        if name in SOUND:
            seeded_net(text)
        else:
            with pytest.raises(CaffeReproError, match="in place"):
                seeded_net(text)

    monkeypatch.setattr("caffe_repro.net.plan.check_in_place_work", lambda *arguments: None)
    nets = {name: seeded_net(text) for name, text in texts.items()}

    def second_pass(caffe):
        np.savez("inputs.npz", **INPUTS)
        for name, net in nets.items():
            (caffe.scratch / f"{name}.prototxt").write_text(texts[name])
            net.save(f"{name}.caffemodel")
        return caffe.script(f"""
            for name in {list(nets)}:
                net = caffe.Net(name + ".prototxt", caffe.TEST, weights=name + ".caffemodel")
                for _ in range(2):
                    net.forward(**np.load("inputs.npz"))
                out[name] = net.blobs["y"].data.copy()
        """)

    theirs = from_caffe("in_place", second_pass)
    for net in nets.values():
        net(**INPUTS)
    differing = {name for name, net in nets.items() if relative_error(net.blobs(**INPUTS)["y"], theirs[name]) > 1e-4}
    assert differing == UNSOUND.keys()


def test_a_top_of_another_shape_is_refused():
    with pytest.raises(CaffeReproError, match="wrong values in place"):
        seeded_net(net_text(["Tile a>a tile_param { tiles: 2 }"]))
