"""The Triton kernels' results: on a GPU, or under the interpreter, where test_kernels_on_a_cpu.py runs this file."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from caffe_repro import load_net
from caffe_repro.data.augment import Crops
from caffe_repro.fast import copies
from tests.support import triton_without_a_gpu
from tests.support.fused import POOL, RELU, TOLERANCE, block, worst_error, write_stacked_run
from tests.support.oracle import relative_error
from tests.support.training import weights_in, write_data, write_net, write_solver
from tools import fp8_emulation

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    triton_without_a_gpu.interpret()
    DEVICE = "cpu"
else:
    DEVICE, pytestmark = "cuda", pytest.mark.gpu


@pytest.fixture(autouse=True)
def _opted_in(monkeypatch):
    monkeypatch.setenv("CAFFE_REPRO_TRITON", "1")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("after", "shape", "outputs", "launches"),
    [(RELU, (1, 4, 11, 7), 64, 1), (RELU + POOL, (7, 8, 9, 6), 128, 2), (RELU + POOL, (2, 64, 14, 15), 64, 2)],
)
def test_pooling_and_masks(precision, after, shape, outputs, launches):
    from caffe_repro.fast.kernels import epilogue

    with patch.object(epilogue, "_grid", wraps=epilogue._grid) as spy:
        assert worst_error(block(shape[1], outputs, after), shape, DEVICE, precision) < TOLERANCE[precision]
    assert spy.call_count == launches


@pytest.mark.parametrize(
    ("precision", "after", "shape"),
    [("bf16", RELU, (7, 3, 3, 4)), ("bf16", RELU + POOL, (2, 1, 3, 4)), ("fp8", RELU + POOL, (7, 64, 3, 2))],
)
def test_a_block_against_the_reference_net(precision, after, shape):
    from caffe_repro.fast.kernels import stack

    with patch.object(stack, "run", wraps=stack.run) as spy:
        error = worst_error(block(shape[1], 64, after), shape, DEVICE, precision, of_input=precision == "fp8")
    assert error < TOLERANCE[precision]
    assert spy.call_count == 2


def crops(count, channels, height, width):
    pixels = torch.randint(256, (count, height, width, channels), dtype=torch.uint8)
    return Crops(pixels, 200 * torch.rand(count, channels), torch.rand(count) < 0.5, 0.5)


def on_device(x):
    return Crops(*(part.to(DEVICE) for part in x[:3]), x.scale) if isinstance(x, Crops) else x.to(DEVICE)


def weights_for(channels, layers):
    params = []
    for outputs, taps, _ in layers:
        params += [torch.nn.init.kaiming_normal_(torch.empty(outputs, channels, taps, taps)), torch.randn(outputs)]
        channels = outputs
    return [param.requires_grad_() for param in params]


@pytest.mark.parametrize(
    ("make", "shape", "layers"),
    [
        (crops, (7, 3, 3, 5), [(128, 3, True)]),
        (crops, (7, 3, 3, 4), [(64, 3, False), (64, 3, True), (128, 1, False), (256, 3, False)]),
        (torch.randn, (250, 128, 3, 1), [(64, 3, True), (192, 3, False)]),
        (torch.randn, (1, 1, 3, 5), [(64, 3, True), (64, 3, True)]),
    ],
)
def test_stacks_round_as_the_emulation_does(make, shape, layers):
    from caffe_repro.fast.kernels import stack

    torch.manual_seed(0)
    x, params = make(*shape) if make is crops else 50 * make(shape).bfloat16(), weights_for(shape[1], layers)
    pools, wanted = [pool for *_, pool in layers], params + ([x.requires_grad_()] if shape[1] > 3 else [])
    ours, theirs = stack.run(on_device(x), [*map(on_device, params)], pools).cpu(), fp8_emulation.run(x, params, pools)
    seed = torch.randn(ours.shape).bfloat16()
    for pair in zip(*([y, *torch.autograd.grad(y, wanted, seed)] for y in (ours, theirs)), strict=True):
        actual, expected = (tensor.detach().float() for tensor in pair)
        # A GPU sums FP8 products in fewer bits, which flips a few of the roundings after them.
        assert (actual - expected).norm() / expected.norm() < (1e-3 if DEVICE == "cpu" else TOLERANCE["fp8"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
def test_fp8_takes_any_range_and_does_not_hide_a_fault(fault):
    from caffe_repro.fast.kernels import stack

    torch.manual_seed(0)
    x, params = torch.randn(2, 64, 1, 2, device=DEVICE), [*map(on_device, weights_for(64, [(64, 1, 0)] * 3))]
    with torch.no_grad():
        params[1::2] = map(torch.zeros_like, params[1::2])
        small, large = (stack.run(x * 2.0**power, params, [False, True, False]) * 2.0**-power for power in (-40, 40))
        assert small.any()
        assert torch.equal(small, large)
        x[0, 0, 0, 0] = fault
        assert not stack.run(x, params, [False, True, False]).isfinite().all()


def test_pixels_get_a_gradient_and_frozen_layers_none():
    write_stacked_run()
    net = load_net("net.prototxt", phase="TRAIN", device=DEVICE, precision="fp8")
    x = torch.randn(2, 3, 2, 2, requires_grad=True)
    net(data=x, label=torch.zeros(2))["loss"].backward()
    assert x.grad.any()
    net.zero_grad()
    net(data=x.detach(), label=torch.zeros(2))["loss"].backward()
    expected = net.params["conv3"][0].grad
    net.zero_grad()
    for param in net.params["conv1"] + net.params["conv2"]:
        param.requires_grad_(False)
    net(data=x.detach(), label=torch.zeros(2))["loss"].backward()
    assert torch.equal(net.params["conv3"][0].grad, expected)
    assert net.params["conv2"][0].grad is None


def step_of(folder, iteration=2):
    return weights_in(f"{folder}/run_iter_{iteration}.caffemodel") - weights_in("initial.caffemodel")


def test_fp8_training_follows_fp32_and_resumes_exactly(cli):
    write_stacked_run(iter_size=2, max_iter=2, snapshot=1)
    train = ("train-from-prototxt", "solver.prototxt", "--device", DEVICE, "--precision")
    cli(*train, "fp32", "--out", "fp32", "--weights", "initial.caffemodel")
    assert "Training in fp8" in cli(*train, "fp8", "--out", "fp8", "--weights", "initial.caffemodel").err
    cli(*train, "fp8", "--out", "resumed", "--resume", "fp8/run_iter_1.solverstate")
    assert 1e-3 < relative_error(step_of("fp8"), step_of("fp32")) < 2 * TOLERANCE["fp8"]
    assert (step_of("resumed") == step_of("fp8")).all()


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "Adam"])
def test_the_update_keeps_the_weights_copies_current(cli, monkeypatch, kind):
    from caffe_repro.fast.kernels import update

    write_data(), write_net(), write_solver(type=f'"{kind}"', max_iter=4, delta=1e-4, base_lr=0.1)
    train = ("train-from-prototxt", "solver.prototxt", "--device", DEVICE, "--precision", "bf16", "--out")
    cli(*train, "cast")
    monkeypatch.setattr(copies, "_FEWEST_VALUES", 10)
    with patch.object(update, "sgd", wraps=update.sgd) as spy:
        cli(*train, "copied")
    assert spy.call_count == (0 if kind == "Adam" else 8)
    assert relative_error(*(weights_in(Path(run, "run_iter_4.caffemodel")) for run in ("copied", "cast"))) < 1e-3
