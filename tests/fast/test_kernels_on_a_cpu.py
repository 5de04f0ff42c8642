"""Keeps the Triton kernels checked where there is no GPU. Triton's mode is fixed at import, hence the processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fused import write_stacked_run
from tests.support.oracle import relative_error
from tests.support.processes import ON_LOOPBACK, torchrun
from tests.support.training import weights_in

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
HOPPER_SHARED_BYTES = 227 * 2**10

# Every launch of a training step of VGG-16 at batch 256, on tensors that have no memory.
COMPILE = """
import json, torch
from tests.support.triton_without_a_gpu import compile_for_hopper, resources
compiled = compile_for_hopper()
from caffe_repro.data.augment import Crops
from caffe_repro.fast.kernels import epilogue, stack, update
torch.set_default_device("meta")
widths = [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512]
params = [torch.empty(s, requires_grad=True) for c, k in zip(widths, widths[1:]) for s in ((k, c, 3, 3), (k,))]
x = Crops(torch.empty(256, 224, 224, 3, dtype=torch.uint8), torch.empty(256, 3), torch.empty(256).bool(), 1.0)
for depth in (13, 1):
    y = stack.run(x, params[: 2 * depth], [layer in (1, 3, 6, 9, 12) for layer in range(depth)])
    y.backward(torch.empty_like(y))
epilogue.pool(y), epilogue.masked(y, y)
update.sgd(*[params[2].detach()] * 3, params[2].detach().bfloat16(), torch.empty(()), 1e-5, 0.9, False)
print(json.dumps([resources(kernel) for kernel in compiled]))
"""


def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/fast/test_kernels.py"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_they_compile_for_hopper_onto_its_tensor_cores_and_fit():
    kernels = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE], cwd=ROOT))
    assert len({kernel["name"] for kernel in kernels}) == 9
    assert max(kernel["shared"] for kernel in kernels) <= HOPPER_SHARED_BYTES
    assert {(kernel["name"], product) for kernel in kernels for product in kernel["products"]} == {
        ("forward_kernel", "bf16.bf16"),
        ("forward_kernel", "e4m3.e4m3"),
        ("input_gradient_kernel", "e5m2.e4m3"),
        ("filter_gradient_kernel", "e5m2.e4m3"),
        ("pixel_gradient_kernel", "bf16.bf16"),
    }


def test_two_processes_train_in_fp8_as_one_does():
    write_stacked_run(max_iter=1)
    program = ["-m", "tests.support.triton_without_a_gpu"]
    train = ["train-from-prototxt", "solver.prototxt", "--precision", "fp8", "--weights", "initial.caffemodel", "--out"]
    environment = {**ON_LOOPBACK, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *program, *train, "one"], env=environment, check=True, capture_output=True)
    torchrun(2, *train, "two", program=program, environment=environment)
    start = weights_in("initial.caffemodel")
    assert relative_error(*(weights_in(f"{run}/run_iter_1.caffemodel") - start for run in ("two", "one"))) < 1e-2
