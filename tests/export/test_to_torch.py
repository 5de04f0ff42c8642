import ast
from pathlib import Path

import pytest
import torch

from caffe_repro.errors import CaffeReproError
from caffe_repro.export import expressions
from caffe_repro.export.support import export_targets
from caffe_repro.layers.registry import LAYER_TYPES
from tests.support.export_cases import HOSTILE_NAME, HOSTILE_NET, as_deploy_net, fork_net, sequence_net
from tests.support.layer_cases import CASES, one_layer
from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal

CONVOLUTION = "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"


def assert_same(net, module, **inputs):
    expected, outputs = net(**inputs), module(*map(torch.from_numpy, inputs.values()))
    assert list(outputs) == list(expected)
    assert max(relative_error(outputs[name], expected[name]) for name in expected) < 1e-6


def source():
    return Path("out/model.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("type_name", [name for name in CASES if export_targets(name) and name != "Silence"])
def test_every_stock_type_said_to_be_exportable_is(type_name, export):
    exported = 0
    for sketch in (one_layer(type_name, seed) for seed in range(4)):
        if prototxt := as_deploy_net(sketch):
            _, module = export(prototxt)  # which checks itself
            exported += isinstance(module, torch.nn.Module)
    assert exported


def test_fork_layers_at_other_sizes(export):
    prototxt = fork_net(with_loops=True)
    assert {name for name, known in LAYER_TYPES.items() if ".forks." in known.__module__} <= set(prototxt.split('"'))
    net, module = export(prototxt)
    regions = torch.tensor([[4.0, 1, 1, 6, 9], [0, 0, 2, 3, 3], [2, 5, 5, 20, 20]]).numpy()
    assert_same(net, module, x=normal(5, 4, 12, 10), regions=regions)


def test_source_reads_as_if_written_by_hand(export):
    export(
        'name: "tiny net"\n'
        + inputs_text(data=(1, 4, 8, 8))
        + layer_text("Convolution", CONVOLUTION, "data", "conv1")
        + layer_text("ReLU", "", "conv1", "relu1")
        + layer_text("Eltwise", "", "data relu1", "sum/1")
        + layer_text("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "sum/1", "pool1")
        + layer_text("InnerProduct", "inner_product_param { num_output: 3 }", "pool1", "fc")
    )
    assert """
class TinyNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(4, 4, 3, padding=1)
        self.pool1 = nn.MaxPool2d(2, stride=2, ceil_mode=True)
        self.fc = nn.Linear(64, 3)

    def forward(self, data: Tensor) -> dict[str, Tensor]:
        _check_shape("data", data, (None, 4, 8, 8))
        x = self.conv1(data)
        x = F.relu(x)  # relu1
        x = data + x  # sum/1
        x = self.pool1(x)
        fc = self.fc(x.flatten(1))
        return {"fc": fc}
""" in source()


def test_sizes_follow_the_input(export):
    net, module = export(
        inputs_text(x=(1, 4, 9, 9))
        + layer_text("Deconvolution", "convolution_param { num_output: 2 kernel_size: 4 stride: 2 }", "x", "up")
        + layer_text("Crop", "crop_param { offset: 1 }", "up x", "cut")
        + layer_text("Pooling", "pooling_param { global_pooling: true }", "cut", "most")
        + layer_text("Reshape", "reshape_param { shape { dim: 0 dim: -1 } }", "cut", "rows")
    )
    assert_same(net, module, x=normal(6, 4, 5, 17))


def test_a_size_that_cannot_be_followed_is_fixed_and_enforced(export):
    net, module = export(inputs_text(x=(1, 2, 8, 8)) + layer_text("SPP", "spp_param { pyramid_height: 2 }"))
    assert_same(net, module, x=normal(5, 2, 8, 8))
    with pytest.raises(ValueError, match=r"must have \(None, 2, 8, 8\)"):
        module(torch.zeros(1, 2, 10, 10))


def test_a_recurrent_net_has_its_batch_on_axis_1(export, caplog):
    net, module = export(sequence_net())
    assert_same(net, module, x=normal(3, 5, 2), flags=normal(3, 5), static=normal(5, 2))
    assert "carries the state of y" in caplog.text


def test_shared_weights_stay_shared(export):
    both = f'param {{ name: "w" }} param {{ name: "b" }} {CONVOLUTION}'
    net, module = export(
        inputs_text(x=(1, 4, 3, 3))
        + layer_text("Convolution", both, "x", "first")
        + layer_text("Convolution", both, "first", "second")
        + layer_text("Convolution", f'param {{ name: "w" }} {CONVOLUTION}', "second", "third")
    )
    assert sum(param.numel() for param in module.parameters()) == net.plan.param_count


def test_names_stay_plain_text(export):
    net, module = export(HOSTILE_NET)
    assert_same(net, module, **{HOSTILE_NAME: normal(2, 3)})
    assert "injected" not in {node.id for node in ast.walk(ast.parse(source())) if isinstance(node, ast.Name)}


def test_a_check_that_proves_little_says_so(export, caplog):
    export(inputs_text(x=(1, 3)) + layer_text("Threshold", "threshold_param { threshold: -9 }"))
    assert "the check says little" in caplog.text


def test_a_wrong_export_is_not_written(export, monkeypatch):
    monkeypatch.setitem(expressions._OPERATORS, "add", ("*", 4))
    with pytest.raises(CaffeReproError, match=r'layer "y" \(Eltwise\).*differs from the reference'):
        export(inputs_text(x=(1, 3)) + layer_text("Eltwise", "", "x x"))
    assert [path.name for path in Path().iterdir()] == ["net.caffemodel"]
