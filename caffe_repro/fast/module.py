"""The net that users get: the reference net, with fused steps and a chosen precision."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caffe_repro.fast import opt_in
from caffe_repro.fast.copies import WeightCopies
from caffe_repro.fast.fusion import fuse_blocks, fuse_stacks, is_eager
from caffe_repro.fast.pieces import Piecewise, in_pieces
from caffe_repro.fast.precision import Precision, in_bf16, is_reduced, set_tf32
from caffe_repro.graph.ir import Value
from caffe_repro.net.matching import Match
from caffe_repro.net.module import Net
from caffe_repro.net.patterns import fp8_convolutions
from caffe_repro.net.plan import Plan
from caffe_repro.net.program import Program, Step


class FastNet(Net):
    """Its parameters are the reference net's, so weights and snapshots pass freely between the two."""

    may_split = True
    _split: tuple[object, Piecewise | None] = (None, None)

    def __init__(
        self,
        plan: Plan,
        match: Match | None = None,
        shared: Mapping[int, nn.Parameter] | None = None,
        *,
        device: torch.device,
        precision: Precision = "fp32",
        copies: WeightCopies | None = None,
    ):
        if precision == "fp8" and not fp8_convolutions(plan):
            raise plan.graph.origin.error(
                "none of its layers can run in fp8",
                hint="that takes 3x3 or 1x1 convolutions with a ReLU, and channels in multiples of 64; use bf16",
            )
        super().__init__(plan, match, shared)
        self.precision, self._copies = precision, copies
        self.to(device)

    def steps(self, keep: Collection[Value]) -> list[Step]:
        # Whoever wants every blob gets the reference's arithmetic, unless that is not the precision asked for.
        if self.precision == "fp8" or not set(self.plan.graph.blobs.values()).issubset(keep):
            return self.fused_steps(keep)
        return self._in_precision(super().steps(keep))

    def fused_steps(self, keep: Collection[Value]) -> list[Step]:
        steps = self._in_precision(fuse_blocks(self.plan, super().steps(keep), keep))
        if self.precision == "fp8" or (self.precision == "bf16" and opt_in.wants_triton()):
            return fuse_stacks(self.plan, steps, keep, in_fp8=self.precision == "fp8")
        return steps

    def _in_precision(self, steps: list[Step]) -> list[Step]:
        return [in_bf16(step, self._copies) for step in steps] if is_reduced(self.precision) else steps

    def run(self, program: Program, inputs: dict[Value, Any], params: Sequence[Tensor]) -> dict[Value, Tensor]:
        if params and params[0].is_cuda:
            with torch.cuda.device(params[0].device):  # Triton launches on the current device, wherever tensors are
                return program.run(inputs, params)
        first: Any = next(iter(inputs.values()), None)
        is_cpu_batch = isinstance(first, Tensor) and first.is_cpu and first.ndim and len(first) > 1
        if not (is_cpu_batch and self.may_split and not torch.is_grad_enabled() and is_eager()):
            return program.run(inputs, params)
        shapes = {value.name: tuple(tensor.shape) for value, tensor in inputs.items()}
        # Only the latest is remembered. In training mode, fewer layers may be split.
        key, (latest, split) = (program, shapes, self.training), self._split  # read once: threads may share the net
        if key != latest:
            split = in_pieces(program, self.plan.shapes_for(shapes), len(first))
            self._split = key, split
        return (split or program).run(inputs, params)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_split": (None, None)}

    def compute(self, inputs: Mapping[str, Any], wanted: Collection[Value]) -> dict[Value, Tensor]:
        if torch.cuda.is_initialized():
            set_tf32(self.precision == "tf32")
        values = super().compute(inputs, wanted)
        return {value: values[value].float() for value in wanted} if is_reduced(self.precision) else values
