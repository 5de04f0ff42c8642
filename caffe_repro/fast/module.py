"""The net that users get: the reference net, with fused steps and a chosen precision."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from caffe_repro.fast.fusion import fuse
from caffe_repro.fast.precision import Precision, in_bf16, set_tf32
from caffe_repro.graph.ir import Value
from caffe_repro.net.matching import Match
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan
from caffe_repro.net.program import Step


class FastNet(Net):
    """Its parameters are the reference net's, so weights and snapshots pass freely between the two."""

    def __init__(
        self,
        plan: Plan,
        match: Match | None = None,
        shared: Mapping[int, nn.Parameter] | None = None,
        *,
        device: torch.device,
        precision: Precision = "fp32",
    ):
        super().__init__(plan, match, shared)
        self.precision = precision
        self.to(device)

    def steps(self, keep: Collection[Value]) -> list[Step]:
        steps = super().steps(keep)
        if not set(self.plan.graph.blobs.values()).issubset(keep):  # whoever wants every blob gets the reference's
            steps = fuse(self.plan, steps, keep)
        return [in_bf16(step) for step in steps] if self.precision == "bf16" else steps

    def compute(self, inputs: Mapping[str, Any], wanted: Collection[Value]) -> dict[Value, Tensor]:
        if torch.cuda.is_initialized():
            set_tf32(self.precision == "tf32")
        values = super().compute(inputs, wanted)
        return {value: values[value].float() for value in wanted} if self.precision == "bf16" else values
