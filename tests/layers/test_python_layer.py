import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_repro import CaffeReproError, load_net
from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal

MODULE = '''
import caffe
import numpy as np

open("imported", "w").close()

class Gain(caffe.Layer):
    """The square of each sample's sum, times a learned gain."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str) + (self.phase == caffe.TEST)

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].num)

    def forward(self, bottom, top):
        self.sums = bottom[0].data.sum(1)
        top[0].data[...] = self.blobs[0].data * self.sums**2

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += np.dot(top[0].diff, self.sums**2)
        if propagate_down[0]:
            bottom[0].diff[...] = (2 * self.blobs[0].data * self.sums * top[0].diff)[:, None]

class Count(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(2)

    def forward(self, bottom, top):
        top[0].data[...] += 1

class Double(caffe.Layer):
    def forward(self, bottom, top):
        bottom[0].data[...] *= 2
'''


@pytest.fixture(autouse=True)
def _module():
    Path("my_layers.py").write_text(MODULE)
    yield
    sys.modules.pop("my_layers", None)


def write_net(layer="Gain", param_str="2", bottoms="x", tops="y"):
    options = f'python_param {{ module: "my_layers" layer: "{layer}" param_str: "{param_str}" }}'
    Path("net.prototxt").write_text(
        "force_backward: true\n" + inputs_text(x=(2, 3)) + layer_text("Python", options, bottoms, tops)
    )
    return "net.prototxt"


def test_nothing_is_imported_unless_allowed():
    with pytest.raises(CaffeReproError, match=r"(?s)net.prototxt:3.*--allow-python"):
        load_net(write_net())
    assert not Path("imported").exists()
    load_net("net.prototxt", allow_python=True)
    assert Path("imported").exists()
    assert "caffe" not in sys.modules
    with pytest.raises(CaffeReproError, match="--allow-python"):
        load_net("net.prototxt")


def test_the_same_class_gives_the_same_numbers_in_caffe(from_caffe):
    net, x = load_net(write_net(), allow_python=True), torch.tensor(normal(4, 3), requires_grad=True)
    y = net(x)["y"]
    y.backward(torch.arange(4.0))
    script = """
        net = caffe.Net("net.prototxt", caffe.TEST)
        net.blobs["x"].reshape(4, 3)
        out["y"] = net.forward(x=np.random.RandomState(0).standard_normal((4, 3)))["y"].copy()
        out["x"] = net.backward(y=np.arange(4))["x"].copy()
        out["gain"] = net.params["y"][0].diff.copy()
    """
    theirs = from_caffe("python_layer", lambda caffe: caffe.script(script))
    for name, ours in {"y": y, "x": x.grad, "gain": net.params["y"][0].grad}.items():
        assert relative_error(ours, theirs[name]) < 1e-6


def test_verify_layers_needs_permission_too(caffe, cli):
    assert "--allow-python" in cli("verify", "layers", write_net(), code=1).err
    assert not Path("imported").exists()
    assert "gradient of blob blob0" in cli("verify", "layers", "net.prototxt", "--allow-python").out


def test_a_data_layer_keeps_its_top_or_gives_way_to_the_caller():
    path = write_net("Count", bottoms="")
    assert load_net(path, input_shapes={"y": (1,)})(x=normal(2, 3), y=[5])["y"].tolist() == [5]
    assert not Path("imported").exists()
    net = load_net(path, allow_python=True)
    assert [net(normal(2, 3))["y"].tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_in_place_work_leaves_the_callers_array():
    x = torch.ones(2, 3)
    doubled = load_net(write_net("Double", tops="x"), allow_python=True)(x)["x"]
    np.testing.assert_array_equal(doubled, 2 * x)


@pytest.mark.parametrize(
    ("layer", "param_str", "message"),
    [
        ("Gian", "2", "loading my_layers.Gian raised AttributeError"),
        ("Gain", "two", r"(?s)Gain.setup.*my_layers.py:12"),
    ],
)
def test_faults_in_the_users_code_are_placed(layer, param_str, message):
    with pytest.raises(CaffeReproError, match=message):
        load_net(write_net(layer, param_str), allow_python=True)


def test_backward_through_an_earlier_pass_is_refused():
    net = load_net(write_net(), allow_python=True)
    earlier = net(normal(2, 3))["y"]
    net(normal(2, 3, seed=1))
    with pytest.raises(CaffeReproError, match="before the next forward"):
        earlier.sum().backward()


IDIOMS = """
import caffe

class Loss(caffe.Layer):
    def setup(self, bottom, top):
        self.phase = self.param_str
        top[0].reshape(1)

    def forward(self, bottom, top):
        bottom[0].diff[...] = 2 if self.phase == "train" else 1
        bottom[0].data[...] = 7

    def backward(self, top, propagate_down, bottom):
        pass
"""


def test_its_own_phase_a_gradient_written_in_forward_and_a_changed_bottom(caplog):
    Path("idioms.py").write_text(IDIOMS)
    options = 'python_param { module: "idioms" layer: "Loss" param_str: "train" }'
    Path("idioms.prototxt").write_text(inputs_text(x=(3,)) + layer_text("Python", options))
    x = torch.ones(3, requires_grad=True)
    load_net("idioms.prototxt", allow_python=True)(x)["y"].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert 'changed its bottom "x"' in caplog.text
