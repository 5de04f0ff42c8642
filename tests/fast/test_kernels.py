"""The Triton kernels: under the interpreter, through the compiler, and on a GPU if there is one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fused import POOL, RELU, TOLERANCE, block, worst_error

triton = pytest.importorskip("triton")

CASES = [(RELU, (1, 3, 11, 7), 64), (RELU + POOL, (7, 8, 9, 6), 128), (RELU + POOL, (2, 64, 14, 15), 64)]

INTERPRETED = """
from unittest.mock import patch
from caffe_repro.fast import kernels
from tests.fast.test_kernels import errors
with patch.object(kernels, "_grid", wraps=kernels._grid) as launches:
    print(max(errors("cpu", "fp32")), launches.call_count)
"""


def errors(device, precision):
    return [worst_error(block(shape[1], outputs, after), shape, device, precision) for after, shape, outputs in CASES]


def test_under_the_interpreter():
    """In a process of its own, since Triton reads the setting when a kernel is defined."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CAFFE_REPRO_TRITON": "1"}
    root = Path(__file__).parents[2]
    error, launches = subprocess.check_output([sys.executable, "-c", INTERPRETED], cwd=root, env=environment).split()
    assert float(error) < TOLERANCE["fp32"]
    assert int(launches) == 5


@pytest.mark.parametrize("name", ["pool_kernel", "unpool_kernel", "mask_kernel"])
def test_they_compile_for_hopper(name):
    from triton.backends.compiler import GPUTarget

    from caffe_repro.fast import kernels

    kernel, constants = getattr(kernels, name), {"C": 128, "PIXELS": kernels.PIXELS, "CHANNELS": kernels.CHANNELS}
    types = {"codes": "*u8", "sums": "*fp32", "total": "i32", "height": "i32", "width": "i32"}
    signature = {name: "constexpr" if name in constants else types.get(name, "*bf16") for name in kernel.arg_names}
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCE)
def test_on_a_gpu(monkeypatch, precision):
    monkeypatch.setenv("CAFFE_REPRO_TRITON", "1")
    assert max(errors("cuda", precision)) < TOLERANCE[precision]
