"""What is exported, what is refused, and what happens to files."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from caffe_repro import load_net
from caffe_repro.errors import CaffeReproError
from caffe_repro.export import run_alone
from caffe_repro.export.job import export_net
from caffe_repro.layers import Layer, register
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.proto.prototxt import parse_net
from tests.support.export_cases import fork_net
from tests.support.small_nets import inputs_text, layer_text

TRAIN_VAL = (
    layer_text("Data", 'data_param { source: "absent" batch_size: 8 }', "", "data label")
    + layer_text("InnerProduct", "inner_product_param { num_output: 3 }", "data", "scores")
    + layer_text("SoftmaxWithLoss", "", "scores label", "loss")
    + layer_text("Accuracy", "", "scores label", "accuracy")
)


def test_the_command_on_a_trained_model(cli, shared):
    model = shared / "corpus/trained/mtcnn_pnet"
    command = ("export", f"{model}.prototxt", f"{model}.caffemodel", "--to", "torch", "--out", "pnet")
    assert "batch x 3 x height x width" in cli(*command).err
    assert sorted(path.name for path in Path("pnet").iterdir()) == ["model.py", "weights.safetensors"]
    assert "--force" in cli(*command, code=1).err
    assert "BLOB=NxCxHxW" in cli(*command, "--input-shape", "1x3x9x9", code=2).err


def test_the_check_cannot_import_this_package():
    Path("model.py").write_text("import caffe_repro.errors")
    run = subprocess.run([sys.executable, "-P", run_alone.__file__, "model.py"], capture_output=True, text=True)
    assert "ModuleNotFoundError: No module named 'caffe_repro" in run.stderr


def test_force_replaces_only_the_exports_own_files(export):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    Path("out/model.py").write_text("old")
    export(inputs_text(x=(1, 2)) + layer_text("TanH"))
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("target", "out", "problem"), [("onnx", ".", "is a folder"), ("torch", "file", "is a file")])
def test_an_unsuitable_path(target, out, problem):
    Path("file").write_text("mine")
    with pytest.raises(CaffeReproError, match=problem):
        export_net("net.prototxt", "net.caffemodel", target, out, force=True)


def test_a_training_net_ends_at_its_scores(export):
    _, module = export(TRAIN_VAL, all_shapes={"data": (8, 5), "label": (8,)}, input_shapes={"data": (8, 5)})
    assert {name: top.shape for name, top in module(torch.zeros(4, 5)).items()} == {"scores": (4, 3)}
    with pytest.raises(CaffeReproError, match=r'(?s)"absent" not found.*--input-shape'):
        export_net(parse_net(TRAIN_VAL), "net.caffemodel", "torch", "other")


def test_a_net_with_one_batch_size_keeps_it(export, caplog):
    _, module = export(inputs_text(x=(2, 3)) + layer_text("Reshape", "reshape_param { shape { dim: 3 dim: 2 } }"))
    assert module(torch.zeros(2, 3))["y"].shape == (3, 2)
    assert "only one batch size" in caplog.text


def test_layers_with_loops_are_refused_together_and_can_be_cut_off(export):
    with pytest.raises(CaffeReproError, match=r"(?s)2 layers.*\(DetectionOutput\).*--output flat --output priors.*ROI"):
        export(fork_net(with_loops=True), "onnx")
    _, module = export(fork_net(with_loops=True), outputs=["priors", "flat", "regions"])
    assert list(module(torch.zeros(1, 4, 6, 6))) == ["priors", "flat"]


@pytest.mark.parametrize(
    ("layer", "outputs", "problem"),
    [
        (layer_text("Dropout", "phase: TRAIN"), [], r"\(Dropout\).*by chance"),
        (layer_text("Filter", "", "x x"), [], r"\(Filter\).*depend on the data"),
        (layer_text("EuclideanLoss", "", "x x"), ["y"], r"\(EuclideanLoss\).*not to inference"),
        (layer_text("EuclideanLoss", "", "x x"), [], "computes no output"),
        (layer_text("TanH", tops="prob"), ["porb"], 'did you mean "prob"'),
    ],
)
def test_refusals(export, layer, outputs, problem):
    with pytest.raises(CaffeReproError, match=f"(?s){problem}"):
        export(inputs_text(x=(2, 1)) + layer, outputs=outputs)


@pytest.fixture
def net_with_own_layer():
    def make(forward):
        register("Own")(type("Own", (Layer,), {"forward": lambda self, x: [forward(x)]}))
        return inputs_text(x=(1, 2)) + layer_text("Own")

    yield make
    del LAYER_TYPES["Own"]


def test_a_users_own_layer_is_traced(export, net_with_own_layer):
    net, module = export(net_with_own_layer(lambda x: 1 - (-x).T.exp_().T / (2 * len(x) + 1)))
    x = torch.ones(50, 2)
    assert torch.equal(module(x)["y"], net(x)["y"])


def test_a_layer_that_branches_on_its_data_is_refused(export, net_with_own_layer):
    with pytest.raises(CaffeReproError, match=r"\(Own\).*cannot be traced without data"):
        export(net_with_own_layer(lambda x: x if x.sum() > 0 else -x))


def test_a_layer_that_branches_on_the_batch_size_fixes_it(export, net_with_own_layer, caplog):
    _, module = export(net_with_own_layer(lambda x: x * min(len(x), 100)))
    assert "(Own): its steps change" in caplog.text
    with pytest.raises(ValueError, match=r"must have \(1, 2\)"):
        module(torch.ones(200, 2))


def test_the_command_says_how_to_check_against_caffe_and_catches_swapped_files(cli):
    Path("my net.prototxt").write_text(TRAIN_VAL)
    load_net("my net.prototxt", input_shapes={"data": (2, 5), "label": (2,)}).save("net.caffemodel")
    options = ("--to", "torch", "--out", "out", "--input-shape", "data=2x5")
    assert "holds weights" in cli("export", "net.caffemodel", "my net.prototxt", *options, code=1).err
    log = cli("export", "my net.prototxt", "net.caffemodel", *options).err
    assert log.endswith("caffe-repro verify layers 'my net.prototxt' net.caffemodel --input-shape=data=2x5\n")
