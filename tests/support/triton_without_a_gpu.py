"""Two ways to check Triton kernels on a CPU. Each needs a process of its own, and is set up before any kernel is."""

import os
import re

import numpy as np
import torch


def interpret():
    """The interpreter rounds bf16 and FP8 wrongly, and multiplies bf16 as integers, so torch does those for it."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    types = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
    }
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}

    def convert(values, source, target, rounding=None):
        converted = torch.from_numpy(np.array(values, order="C")).view(types[source.scalar]).to(types[target.scalar])
        return converted.view(bits[converted.itemsize]).numpy()

    def dot(builder, a, b, total, *settings):
        a, b = (convert(operand.data, operand.dtype, tl.float32).view(np.float32) for operand in (a, b))
        return interpreter.TensorHandle(a @ b + total.data, total.dtype.scalar)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6's fails on numpy 2.4

    interpreter._patch_lang_tensor = patch_tensor
    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot


def compile_for_hopper():
    """From now on a launch compiles its kernel, with the same specialisation, and adds it to the returned set."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    compiled = set()

    def launcher(kernel, grid):
        return lambda *arguments, **settings: compiled.add(kernel.run(*arguments, grid=grid, warmup=True, **settings))

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = launcher
    return compiled


def resources(kernel):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "products": sorted(set(re.findall(r"wgmma\.mma_async\S*\.f32\.(\S+)", kernel.asm["ptx"]))),
    }


if __name__ == "__main__":  # caffe-repro, under the interpreter
    from caffe_repro.cli.app import main

    interpret()
    main()
