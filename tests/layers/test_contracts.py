"""What the solver, the exports and the fast path take on trust from every layer."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from caffe_repro.fast.module import FastNet
from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_plan
from caffe_repro.net.summary import summarize
from caffe_repro.proto.prototxt import parse_net
from tests.support.layer_cases import CASES, one_layer
from tests.support.parity import net_of
from tests.support.small_nets import inputs_text, layer_text

DRAWS = 8
CONVOLUTION = "convolution_param { num_output: 1 kernel_size: 1 weight_filler { value: 1 } }"


def trials(type_name):
    """Each draw's layer, with the bottoms and blobs that it gets in its net."""
    for seed in range(DRAWS):
        sketch = one_layer(type_name, seed)
        if sketch.refusal:
            continue
        net = net_of(sketch)
        planned = next(planned for planned in net.plan.layers if planned.node.name.startswith(type_name.lower()))
        with torch.no_grad():
            values = net.compute(sketch.inputs, planned.node.bottoms)
        blobs = {spec.name: net.param_list[i].detach() for spec, i in zip(planned.specs, planned.params, strict=True)}
        yield planned.layer, [values[bottom] for bottom in planned.node.bottoms], blobs


def run(layer, bottoms, blobs):
    layer.reset()
    return layer.forward(*bottoms, **{name: blob.clone() for name, blob in blobs.items()})


@pytest.mark.parametrize("type_name", CASES)
def test_contracts(type_name):
    for layer, bottoms, blobs in trials(type_name):
        shapes, originals = [tuple(bottom.shape) for bottom in bottoms], [bottom.clone() for bottom in bottoms]
        with FlopCounterMode(display=False) as counter:
            tops = run(layer, bottoms, blobs)
        torch.testing.assert_close(bottoms, originals, rtol=0, atol=0, msg="it changed a bottom")

        is_native = not hasattr(layer, "geometry") or type_name == "Pooling" or len(layer.geometry.kernel) <= 3
        if is_native:
            assert layer.multiply_accumulates(*shapes) == counter.get_total_flops() // 2

        last = [b.contiguous(memory_format=torch.channels_last) if b.ndim == 4 else b for b in bottoms]
        torch.testing.assert_close(run(layer, last, blobs), tops, equal_nan=True, rtol=1e-4, atol=1e-5)

        if type_name != "Filter":
            # A meta tensor has no values, so this fails on anything that would make a GPU wait for the host.
            on_meta = run(layer, [b.to("meta") for b in bottoms], {name: b.to("meta") for name, b in blobs.items()})
            assert [top.shape for top in on_meta] == [top.shape for top in tops]

        is_a_batch = all(shape and shape[0] == shapes[0][0] > 1 for shape in shapes)
        if bottoms and is_a_batch and layer.is_batch_separable(*shapes):
            rows = [run(layer, [bottom[row : row + 1] for bottom in bottoms], blobs) for row in range(shapes[0][0])]
            joined = [
                torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean() for parts in zip(*rows, strict=True)
            ]
            torch.testing.assert_close(joined, tops, equal_nan=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("type_name", CASES)
def test_runs_in_bf16(type_name):
    sketch = next(sketch for seed in range(DRAWS) if not (sketch := one_layer(type_name, seed)).refusal)
    reference = net_of(sketch)
    shared = dict(enumerate(net_of(sketch).param_list))
    reduced = FastNet(sketch.plan(), shared=shared, device=torch.device("cpu"), precision="bf16")
    outputs = reduced(**sketch.inputs)
    for name, expected in reference(**sketch.inputs).items():
        torch.testing.assert_close(outputs[name], expected, equal_nan=True, rtol=0.05, atol=0.05)


def test_indices_survive_bf16():
    text = inputs_text(x=(1, 1, 40, 40)) + layer_text("Convolution", CONVOLUTION, tops="c")
    text += layer_text("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "c", "y mask")
    net = FastNet(read_plan(parse_net(text)), device=torch.device("cpu"), precision="bf16")
    x = torch.zeros(1, 1, 40, 40)
    x[..., 1::2, 1::2] = 1
    assert net(x)["mask"][0, 0, -1, -1] == 40 * 40 - 1


def test_generated_tops_follow_the_net():
    text = inputs_text(x=(2,)) + layer_text("DummyData", "dummy_data_param { shape { dim: 2 } }", "", "zeros")
    text += layer_text("Bias", "bias_param { axis: 0 }", "x", "b") + layer_text("Eltwise", "", "b zeros")
    assert Net(read_plan(parse_net(text))).to("meta")(torch.ones(2))["y"].device.type == "meta"


def test_receptive_fields():
    text = inputs_text(x=(1, 2, 32, 32))
    text += layer_text(
        "Convolution", "convolution_param { num_output: 2 kernel_size: 3 dilation: 2 stride: 2 }", tops="a"
    )
    text += layer_text("BatchNorm", "", "a", "b") + layer_text("Pooling", "pooling_param { kernel_size: 3 }", "b", "c")
    text += layer_text("Concat", "", "c c", "d") + layer_text("Crop", "", "a c", "e") + layer_text("MVN", "", "d", "f")
    fields = {row.name: row.receptive_field for row in summarize(read_plan(parse_net(text)))}
    assert fields == {"x": (1, 1), "a": (5, 5), "b": (5, 5), "c": (9, 9), "d": (9, 9), "e": (9, 9), "f": None}


def test_shapes_need_no_torch(tmp_path):
    for name in CASES:
        sketch = next(sketch for seed in range(DRAWS) if not (sketch := one_layer(name, seed)).refusal)
        (tmp_path / f"{name}.{sketch.phase}").write_text(sketch.text)
    program = """
import pathlib, sys
from caffe_repro.net.reading import read_plan
from caffe_repro.net.summary import summarize
for path in pathlib.Path().iterdir():
    for planned in (plan := read_plan(path, path.suffix[1:])).layers:
        planned.layer.is_batch_separable(*plan.bottom_shapes(planned.node))
    summarize(plan)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
