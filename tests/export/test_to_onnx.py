from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from caffe_repro.errors import CaffeReproError
from caffe_repro.export import onnx_gaps, to_onnx
from tests.support.export_cases import HOSTILE_NAME, HOSTILE_NET, fork_net, sequence_net
from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal

SUM_POOL = layer_text("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 2 }", "r", "pooled")
STABLE_SORT = layer_text("ArgMax", "argmax_param { axis: 1 top_k: 3 }", "r", "best")
RECTIFIED = inputs_text(x=(2, 4, 6, 7)) + layer_text("ReLU", "", "x", "r")  # so with ties


def assert_same(net, path, **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
    expected = net(**inputs)
    assert list(outputs) == list(expected)
    assert max(relative_error(outputs[name], expected[name]) for name in expected) < 1e-5
    return session


def test_fork_layers_in_one_file_with_a_free_batch(export):
    net, path = export(fork_net(with_loops=False), "onnx")
    session = assert_same(net, path, x=normal(5, 4, 6, 6))
    assert session.get_inputs()[0].shape == ["batch", 4, 6, 6]
    assert [output.shape for output in session.get_outputs()] == [["batch", 144], [1, 2, 144], ["batch", 4, 9, 9]]
    assert {"a", "mask", "gate"} <= {name for node in onnx.load(path).graph.node for name in node.output}
    assert sorted(file.name for file in Path().iterdir()) == ["net.caffemodel", "out"]
    assert b"model.py" not in path.read_bytes()


def test_calls_that_the_exporter_gets_wrong(export):
    batch_norm = layer_text("BatchNorm", "batch_norm_param { use_global_stats: false }", "r", "normalized")
    halves = layer_text("Slice", "slice_param { axis: 0 }", "r", "first second")
    assert_same(*export(RECTIFIED + SUM_POOL + STABLE_SORT + batch_norm + halves, "onnx"), x=normal(10, 4, 6, 7))


def test_a_recurrent_net(export):
    inputs = {"x": normal(3, 5, 2), "flags": normal(3, 5), "static": normal(5, 2)}
    session = assert_same(*export(sequence_net(), "onnx"), **inputs)
    assert [value.shape for value in session.get_inputs()] == [[3, "batch", 2], [3, "batch"], ["batch", 2]]


def test_an_exported_model_is_not_taken_for_a_damaged_caffemodel(export, cli):
    _, path = export(RECTIFIED, "onnx")
    assert "this is an ONNX model" in cli("inspect", path.rename("model.onnx"), code=1).err


def test_any_names_are_kept(export):
    assert_same(*export(HOSTILE_NET, "onnx"), **{HOSTILE_NAME: normal(4, 3)})


def test_large_weights_go_beside_the_model_and_a_changed_input_is_renamed(export, monkeypatch):
    monkeypatch.setattr(to_onnx, "LARGEST_SINGLE_FILE", 0)
    Path("out.data").write_text("from an earlier export")
    net, path = export(inputs_text(x=(1, 600)) + layer_text("Scale", "", "x", "x").replace('"x"', '"s"', 1), "onnx")
    assert Path("out.data").stat().st_size == 2400
    [result] = onnxruntime.InferenceSession(path).run(["x_out"], {"x": normal(2, 600)})
    np.testing.assert_array_equal(result, net(normal(2, 600))["x"].detach())


@pytest.mark.parametrize(("planted", "problem"), [(torch.sigmoid, "differs from the reference"), (torch.mm, "convert")])
def test_a_spoilt_layer_is_named(export, monkeypatch, planted, problem):
    monkeypatch.setattr(onnx_gaps, "_filled", lambda c: replace(c, function=planted) if c.node.type == "TanH" else c)
    with pytest.raises(CaffeReproError, match=rf"\(TanH\).*{problem}"):
        export(RECTIFIED + layer_text("TanH", "", "r", "t") + layer_text("AbsVal", "", "t"), "onnx")
    assert not Path("out").exists()


def test_magnified_rounding_is_told_from_a_fault(export, caplog):
    # tanh(x) less its own formula is nothing but rounding error, which differs between any two libraries.
    export(
        inputs_text(x=(1, 200))
        + layer_text("TanH", "", "x", "a")
        + layer_text("Power", "power_param { scale: 2 }", "x", "doubled")
        + layer_text("Sigmoid", "", "doubled", "s")
        + layer_text("Power", "power_param { scale: 2 shift: -1 }", "s", "b")
        + layer_text("Eltwise", "eltwise_param { coeff: 1 coeff: -1 }", "a b"),
        "onnx",
    )
    assert "magnifies rounding errors" in caplog.text


def test_a_fault_is_found_behind_a_constant_output(export, monkeypatch):
    monkeypatch.setattr(onnx_gaps, "_filled", lambda c: replace(c, function=torch.sin) if c.node.type == "TanH" else c)
    saturated = layer_text("Threshold", "threshold_param { threshold: -9 }", "t")
    with pytest.raises(CaffeReproError, match=r"\(TanH\).*differs"):
        export(RECTIFIED + layer_text("TanH", "", "r", "t") + saturated, "onnx")
