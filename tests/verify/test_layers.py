"""`verify layers` names a planted fault, and passes a correct net."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_repro.layers.activation import ReLU
from caffe_repro.layers.base import with_gradient_of
from caffe_repro.layers.normalization import LRN
from caffe_repro.layers.pooling import Pooling
from caffe_repro.net.closeness import relative_error
from caffe_repro.verify.dump import DUMP_SCRIPT
from caffe_repro.verify.layers import Trial, verify_layers
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.layer_cases import CASES, one_layer
from tests.support.parity import net_of
from tests.support.small_nets import inputs_text, layer_text, normal, seeded_net

NET = (
    inputs_text(x=(3, 2, 7, 7), label=(3,))
    + layer_text("Convolution", "convolution_param { num_output: 3 kernel_size: 3 }", "x", "conv")
    + layer_text("BatchNorm", "batch_norm_param { use_global_stats: false }", "conv", "bn")
    + 'layer { name: "relu" type: "ReLU" bottom: "bn" top: "bn" }\n'
    + layer_text("LRN", "", "bn", "norm")
    + layer_text("Eltwise", "", "bn norm", "sum")
    + layer_text("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "sum", "pool")
    + layer_text("Dropout", "phase: TRAIN", "pool", "drop")
    + layer_text("InnerProduct", "inner_product_param { num_output: 4 }", "drop", "<fc>")
    + layer_text("Accuracy", "", "<fc> label", "accuracy")
    + 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "<fc>" bottom: "label" }\n'
)


@pytest.fixture
def verify(from_caffe, cli):
    """Runs the command against a dump, made as a user would make it."""
    Path("net.prototxt").write_text(NET)
    seeded_net(NET).save("net.caffemodel")

    def dump(caffe):
        cli("verify", "layers", "--write-script", "dump_caffe.py")
        subprocess.run([caffe.python, "dump_caffe.py", "net.prototxt", "net.caffemodel"], check=True)
        with np.load("dump.npz") as arrays:
            return dict(arrays)

    np.savez("dump.npz", **from_caffe("dump", dump))
    return lambda *more, code=0, files=("net.prototxt", "net.caffemodel"): cli(
        "verify", "layers", *files, "--against", "dump.npz", *more, code=code
    )


def verdicts(result):
    return {layer["name"]: layer["verdict"] for layer in json.loads(result.out)["layers"]}


def differing(result):
    return [name for name, verdict in verdicts(result).items() if verdict == "differs"]


def test_a_correct_net_passes(verify):
    result = verify("--json", "--html", "page.html")
    assert verdicts(result) == dict.fromkeys(verdicts(result), "agrees") | {
        "x": "input",
        "label": "input",
        "drop": "random",
    }
    # Under BatchNorm a bias has no gradient, so both sides hold nothing but rounding.
    bias = json.loads(result.out)["layers"][2]["arrays"][-1]
    assert bias["name"] == "bias"
    assert 1e-4 < bias["own_error"] < bias["allowed"]
    page = Path("page.html").read_text()
    assert page.count("<circle") == len(verdicts(result))
    assert "<fc>" not in page
    assert "&lt;fc&gt;" in page


def test_a_forward_fault_is_named_and_not_those_that_inherit_it(verify, monkeypatch):
    forward = LRN.forward
    monkeypatch.setattr(LRN, "forward", lambda self, bottom: [forward(self, bottom)[0] * 1.001])
    result = verify("--json", code=1)
    assert differing(result) == ["norm"]
    assert 'layer "norm" (LRN) is the first to diverge: top "norm" is off by 1.0e-03' in result.err
    inherited = json.loads(result.out)["layers"][6]["arrays"][0]
    assert inherited["end_to_end_error"] > 1e-4 > inherited["own_error"]
    assert "DIFFERS" in verify(code=1).out
    verify("--tolerance", "0.01")


def test_a_fault_in_a_gradient_alone(verify, monkeypatch):
    monkeypatch.setattr(ReLU, "forward", lambda self, bottom: [with_gradient_of(bottom.relu(), bottom)])
    result = verify("--json", code=1)
    assert differing(result) == ["relu"]
    assert 'the gradient of bottom "bn"' in result.err


def test_a_nan_is_a_fault(verify, monkeypatch):
    monkeypatch.setattr(ReLU, "forward", lambda self, bottom: [bottom.sqrt()])
    result = verify("--json", "--html", "page.html", code=1)
    json.loads(result.out, parse_constant=pytest.fail)
    assert differing(result) == ["relu"]


def test_a_wrong_shape_ends_the_comparison(verify, monkeypatch):
    forward = Pooling.forward
    monkeypatch.setattr(Pooling, "forward", lambda self, bottom: [forward(self, bottom)[0][..., :2, :2]])
    result = verify("--json", code=1)
    assert 'top "pool" is 3x3x2x2 here, but 3x3x3x3 there' in result.err
    assert verdicts(result)["<fc>"] == "not compared"


def test_one_changed_weight(verify):
    net = seeded_net(NET)
    net.params["<fc>"][1].data[2] += 0.01
    net.save("net.caffemodel")
    assert differing(verify("--json", code=1)) == ["<fc>"]


@pytest.mark.parametrize(
    ("old", "new", "layer"),
    [
        ("kernel_size: 2 stride: 2", "kernel_size: 2 stride: 2 pool: AVE", "pool"),
        ('bottom: "norm"', 'bottom: "conv"', "sum"),
        ("kernel_size: 2 stride: 2", "kernel_size: 2 stride: 2 pad: 1", "pool"),
    ],
)
def test_a_changed_file(verify, old, new, layer):
    Path("net.prototxt").write_text(NET.replace(old, new))
    assert f'layer "{layer}"' in verify(code=1).err


def test_a_dump_that_does_not_belong(verify):
    assert "made with the weights net.caffemodel" in verify(files=["net.prototxt"], code=1).err
    assert "its own phase" in verify("--seed", 3, code=1).err
    Path("net.prototxt").write_text(NET + layer_text("ReLU", "", "<fc>"))
    assert "another net" in verify(code=1).err
    Path("dump.npz").write_bytes(Path("dump.npz").read_bytes()[:5000])
    assert "cut short" in verify(code=1).err
    np.savez("dump.npz", data=[1])
    assert "not a dump" in verify(code=1).err
    Path("dump.npz").unlink()
    assert "cannot read" in verify(code=1).err


def test_without_a_working_caffe(cli, monkeypatch):
    Path("net.prototxt").write_text(NET)
    monkeypatch.delenv("CAFFE_PYTHON", raising=False)
    assert "CAFFE_PYTHON is not set" in cli("verify", "layers", "net.prototxt", code=1).err
    monkeypatch.setenv("CAFFE_PYTHON", "./absent")
    assert "cannot run CAFFE_PYTHON" in cli("verify", "layers", "net.prototxt", code=1).err
    monkeypatch.setenv("CAFFE_PYTHON", sys.executable)
    assert "No module named 'caffe'" in cli("verify", "layers", "net.prototxt", code=1).err


def test_caffes_own_refusal_is_passed_on(caffe, cli):
    Path("net.prototxt").write_text(inputs_text(x=(1, 2)) + layer_text("Swish"))
    assert "Unknown layer type: Swish" in cli("verify", "layers", "net.prototxt", code=1).err


def test_given_inputs_and_absent_data(caffe, cli):
    source = layer_text("Data", 'data_param { source: "absent" batch_size: 9 }', "", "x label")
    Path("net.prototxt").write_text(source + NET.split("\n", 2)[2])
    assert "--input-shape" in cli("verify", "layers", "net.prototxt", code=1).err
    np.savez("inputs.npz", x=normal(2, 2, 9, 9))
    options = "--inputs", "inputs.npz", "--input-shape", "label=2", "--no-gradients", "--json"
    result = json.loads(cli("verify", "layers", "net.prototxt", *options).out)
    assert [array["shape"] for array in result["layers"][1]["arrays"]] == [[2, 3, 7, 7]]
    assert result["own_gradient_error"] is None


def test_what_proves_nothing_is_said(caffe, cli):
    text = inputs_text(x=(2, 2), label=(2,)) + layer_text("Accuracy", "", "x label", "tied") + layer_text("Log")
    Path("net.prototxt").write_text(text)
    np.savez("inputs.npz", x=-np.ones((2, 2)), label=[1, 1])
    result = cli("verify", "layers", "net.prototxt", "--inputs", "inputs.npz", "--json")
    assert verdicts(result)["tied"] == "not compared"
    assert 'warning: layer "y" gives NaN' in result.err


def test_every_layer_type_can_be_dumped(caffe):
    """All in one net, since each run of Caffe takes a second to start."""
    layers, inputs = [], {}
    for name in CASES:
        sketch = next(s for seed in range(20) if not (s := one_layer(name, seed)).refusal and s.phase == "TEST")
        for node, values in zip(net_of(sketch).plan.graph.nodes, sketch.layers, strict=True):
            values["name"] = f"{name}/{node.name}"
            values.update(
                {side: [f"{name}/{blob}" for blob in getattr(node.definition, side)] for side in ("bottom", "top")}
            )
        layers += sketch.layers
        inputs |= {f"{name}/{blob}": values for blob, values in sketch.inputs.items()}
        parameters = {f"{name}/{blob}": values for blob, values in sketch.parameters.items()}
        for layer in sketch.layers:
            if layer["name"] in parameters:
                layer.update(type="Input", input_param=layer.pop("parameter_param"))
        inputs |= parameters
    sketch.layers = layers
    Path("net.prototxt").write_text(sketch.text)
    comparison = verify_layers("net.prototxt", None, "caffe", Trial(inputs=inputs))
    assert comparison.first_divergence is None
    with_gradients = {layer.type for layer in comparison.layers if layer.worst("gradient") is not None}
    assert CASES.keys() - with_gradients == {"Accuracy", "ArgMax", "DummyData", "Silence", "Threshold"}


@pytest.mark.parametrize(
    ("variant", "old", "new", "message"),
    [
        ({}, "pool: MAX", "pool: AVE", 'layer "pool1" (Pooling) is the first to diverge'),
        ({}, 'name: "relu3_1"\n  type: "ReLU"', 'name: "relu3_1"\n  type: "Dropout"', "has ReLU"),
        ({"config": "C"}, "", "", "only VGG A, B, D, E"),
        ({"crop": 33}, "", "", "multiples of 32"),
    ],
)
def test_torchvision_brings_its_own_architecture(cli, variant, old, new, message):
    text = deploy_net_text(Variant(**{"config": "A", "classes": 4, "crop": 32, "width": 1 / 32, **variant}))
    Path("net.prototxt").write_text(text.replace(old, new))
    assert message in cli("verify", "layers", "net.prototxt", "--against", "torchvision", code=1).err


def test_infinities_must_match_and_do_not_hide_errors():
    theirs = torch.tensor([np.inf, np.nan, -3.4e38, 2])
    assert relative_error(torch.tensor([np.inf, np.nan, -3.4e38, 1]), theirs) == 0.5
    assert relative_error(torch.tensor([np.inf, 0, -3.4e38, 2]), theirs) == np.inf


def test_the_script_suits_python_2():
    newer = (ast.JoinedStr, ast.AnnAssign, ast.NamedExpr, ast.MatMult, ast.Nonlocal, ast.YieldFrom)
    nodes = list(ast.walk(ast.parse(DUMP_SCRIPT.read_text(encoding="ascii"))))
    assert not [node for node in nodes if isinstance(node, newer) or getattr(node, "annotation", None)]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert modules == {"argparse", "caffe", "io", "json", "numpy", "os", "tempfile", "zipfile"}


def test_an_imported_net_can_be_compared_with_torchvision(cli):
    Path("net.prototxt").write_text(deploy_net_text(Variant("A", 4, crop=32, width=1 / 32), subtracts_mean=True))
    result = json.loads(cli("verify", "layers", "net.prototxt", "--against", "torchvision", "--json").out)
    assert [(layer["type"], layer["verdict"]) for layer in result["layers"][1:3]] == [
        ("Bias", "agrees"),
        ("Convolution", "agrees"),
    ]


@pytest.mark.parametrize(("against", "hint"), [("Caffe", 'did you mean "caffe"'), ("model.onnx", "export has checked")])
def test_an_unknown_other_side(cli, against, hint):
    assert hint in cli("verify", "layers", "net.prototxt", "--against", against, code=1).err
