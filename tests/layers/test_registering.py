"""A user's own layer. The example in docs/layers.md is the one that runs here."""

import copy
import re
from pathlib import Path

import pytest

from caffe_repro import CaffeReproError, load_net
from caffe_repro.layers import Layer, register
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.reports.inspection import inspect_file
from tests.support.small_nets import inputs_text, layer_text

MANUAL = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def _own_layer():
    known = dict(LAYER_TYPES)
    exec(re.search(r"```python\n(from caffe_repro.layers import.*?)```", MANUAL, re.DOTALL)[1], {})
    yield
    LAYER_TYPES.clear()
    LAYER_TYPES.update(known)


def write_net(options, rest=""):
    Path("net.prototxt").write_text(inputs_text(x=(1, 2)) + layer_text("Gain", options) + rest)
    return Path("net.prototxt")


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", [2, 4]), ("gain_param { factor: 3 }", [3, 6]), ('gain_param: <\n # } "\n factor: -1 >', [-1, -2])],
)
def test_options_that_the_schema_lacks(options, expected):
    net = load_net(write_net(options))
    assert net([[1, 2]])["y"].tolist() == copy.deepcopy(net)([[1, 2]])["y"].tolist() == [expected]
    assert inspect_file(Path("net.prototxt")).data["param_count"] == 2


def test_its_blobs_learn_and_are_saved():
    net = load_net(write_net(""))
    net([[1, 2]])["y"].sum().backward()
    offset = net.params["y"][0]
    offset.data -= offset.grad
    net.save("net.caffemodel")
    assert load_net("net.prototxt", "net.caffemodel")([[1, 2]])["y"].tolist() == [[1, 3]]


def test_every_kind_of_field():
    @register("Kinds", options="kinds_param", fields={"on": True, "count": 1, "label": "a", "sizes": list[int]})
    class Kinds(Layer):
        pass

    write_net("", layer_text("Kinds", 'kinds_param { count: -4 label: "é}" sizes: [1, 2] }', "y", "z"))
    options = load_net("net.prototxt").plan.layers[-1].layer.options
    assert (options.on, options.count, options.label, options.sizes) == (True, -4, "é}", [1, 2])


@pytest.mark.parametrize(
    ("options", "rest", "message"),
    [
        ("gain_param { facter: 3 }", "", r'net.prototxt:2: layer "y" \(Gain\).*"facter"\.\n.*gain_param { facter'),
        ("gain_param {\n factor: 3\n}", layer_text("ReLU", "", "z", "w"), "net.prototxt:5: .*not made by"),
        ("gian_param { }", "", "gian_param"),
    ],
)
def test_errors_keep_their_lines(options, rest, message):
    with pytest.raises(CaffeReproError, match=message):
        load_net(write_net(options, rest))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ReLU", {}, "already registered"),
        ("New", {"options": "new_param"}, "declare its fields"),
        ("New", {"options": "relu_param", "fields": {}}, "name of its own"),
        ("New", {"options": "new_param", "fields": {"sizes": [1]}}, "list\\[int\\]"),
    ],
)
def test_faulty_registrations(name, arguments, message):
    with pytest.raises(CaffeReproError, match=message):
        register(name, **arguments)(type("New", (Layer,), {}))
