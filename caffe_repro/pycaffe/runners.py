"""One layer at a time, from blobs to blobs. Scripts stop between layers, and change data and diffs there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from caffe_repro.graph.ir import Node, Value
from caffe_repro.layers.loss import LabelledLayer
from caffe_repro.layers.python_layer import PythonLayer
from caffe_repro.net.plan import PlannedLayer
from caffe_repro.net.program import Step
from caffe_repro.proto.schema import Shape, format_shape
from caffe_repro.pycaffe.blob import Blob
from caffe_repro.pycaffe.runtime import HOST
from caffe_repro.pycaffe.wiring import Wired


@dataclass(eq=False)
class Runner:
    """An element of `net.layers`. As it stands it does nothing, which is what an Input layer does."""

    wired: Wired
    bottoms: list[Blob]
    tops: list[Blob]
    blobs: list[Blob] = field(default_factory=list)

    @property
    def type(self) -> str:
        return self.wired.planned.node.type if self.wired.planned else "Split"

    def reshape(self) -> None:
        pass

    def forward(self, device: torch.device) -> None:
        pass

    def backward(self, device: torch.device) -> None:
        """Overwrites the bottoms' diffs, and adds to those of the blobs."""


class SplitRunner(Runner):
    def reshape(self) -> None:
        values = self.bottoms[0].data
        for top in self.tops:
            if top.shape != values.shape:
                top.reshape(*values.shape)
            top.share_data(values)

    def forward(self, device: torch.device) -> None:
        self.reshape()

    def backward(self, device: torch.device) -> None:
        if self.wired.propagate_down[0]:
            total = self.bottoms[0].diff
            total[...] = self.tops[0].diff
            for top in self.tops[1:]:
                total += top.diff


class _Recording(NamedTuple):
    """One layer's autograd graph. On the CPU its operands are the blobs' own memory, so later edits count."""

    operands: list[Tensor]  # the bottoms, then the blobs
    tops: Sequence[Tensor]


class StepRunner(Runner):
    """Runs a step of one layer."""

    def set_up(self, step: Step, learns: Sequence[bool], overwritten: Mapping[Value, Node]) -> None:
        self._planned, self._compute = step.layers[0], step.compute
        self._layer, wired = self._planned.layer, self.wired
        self._wanted = [wired.needs_backward and wanted for wanted in (*wired.propagate_down, *learns)]
        self._records = any(self._wanted) and not _reads_blobs_in_backward(self._planned, overwritten)
        self._fragile = [slot for slot, bottom in enumerate(step.bottoms) if bottom in overwritten]
        self._shares = self._layer.shares_memory and not any(top in overwritten for top in step.tops)
        self._recording: _Recording | None = None
        self._checked: list[Shape] = []

    def reshape(self) -> None:
        for top, shape in zip(self.tops, self._top_shapes(), strict=True):
            top.reshape(*shape)
            if self._shares:
                top.share_data(self.bottoms[0].data)

    def _top_shapes(self) -> list[Shape]:
        layer, bottoms = self._layer, [bottom.shape for bottom in self.bottoms]
        tops = layer.top_shapes(*bottoms)
        for spec, blob in zip(layer.blob_specs(*bottoms), self.blobs, strict=True):
            if spec.shape != blob.shape:
                raise layer.error(
                    f"with bottoms of {', '.join(map(format_shape, bottoms))} its {spec.name} must be "
                    f"{format_shape(spec.shape)}, but it is {format_shape(blob.shape)}"
                )
        return tops

    def forward(self, device: torch.device) -> None:
        self._recording = None
        recording = self._run(device, self._records)
        for top, values in zip(self.tops, recording.tops, strict=True):
            if self._shares:
                top.reshape(*values.shape)
                top.share_data(self.bottoms[0].data)
            else:
                top.store(values)
        if device != HOST:
            copies = recording.operands[len(self.bottoms) :]
            for spec, blob, copy in zip(self._planned.specs, self.blobs, copies, strict=True):
                if spec.is_statistic:
                    blob.store(copy)

    def _run(self, device: torch.device, record: bool) -> _Recording:
        blobs, count = [*self.bottoms, *self.blobs], len(self.bottoms)
        shapes = [blob.shape for blob in blobs]
        if shapes != self._checked and not isinstance(self._layer, PythonLayer):  # which reshapes itself
            self._top_shapes()
            self._checked = shapes
        operands = [torch.from_numpy(blob.data) for blob in blobs]
        if device != HOST:
            operands = [operand.to(device) for operand in operands]
        if record:
            for slot in self._fragile:
                operands[slot] = operands[slot].clone()
            for operand, wanted in zip(operands, self._wanted, strict=True):
                operand.requires_grad = wanted
        recording = _Recording(operands, self._compute(operands[:count], operands[count:]))
        if record:
            self._recording = recording
        return recording

    def backward(self, device: torch.device) -> None:
        if not any(self._wanted):
            return
        recording = self._recording
        if not (self._records and recording and [t.shape for t in recording.tops] == [t.shape for t in self.tops]):
            recording = self._run(device, record=True)
        slots = [slot for slot, wanted in enumerate(self._wanted) if wanted]
        tops, seeds = [], []
        for values, top in zip(recording.tops, self.tops, strict=True):
            if values.shape != top.shape:
                raise self._layer.error("its bottoms have been reshaped", hint="call forward before backward")
            if values.requires_grad:
                tops.append(values)
                seeds.append(torch.from_numpy(top.diff).to(values.device))
        operands = [recording.operands[slot] for slot in slots]
        # The graph is kept because scripts go backward many times from one forward pass.
        diffs = torch.autograd.grad(tops, operands, seeds, retain_graph=True, allow_unused=True) if tops else ()
        found = dict(zip(slots, diffs, strict=False))
        for slot, blob in enumerate(self.blobs, start=len(self.bottoms)):
            if (diff := found.get(slot)) is not None:
                torch.from_numpy(blob.diff).add_(diff.cpu())
        for slot, bottom in enumerate(self.bottoms):
            if (diff := found.get(slot)) is None:
                if self._wanted[slot]:
                    bottom.diff[...] = 0
            elif diff.shape != bottom.shape:
                raise self._layer.error("its bottoms have been reshaped", hint="call forward before backward")
            else:
                torch.from_numpy(bottom.diff).copy_(diff)


def _reads_blobs_in_backward(planned: PlannedLayer, overwritten: Mapping[Value, Node]) -> bool:
    """Caffe takes labels, and a ReLU's signs, from the blobs as they are when it goes backward."""
    node = planned.node
    if node.type == "ReLU" and planned.layer.options.negative_slope >= 0:
        holder = node.tops[0] if node.is_in_place() else node.bottoms[0]
        if holder in overwritten and overwritten[holder].type == "Dropout" and holder in node.tops:
            holder = overwritten[holder].tops[0]  # it keeps the sign of whatever gets a gradient
        return holder not in overwritten
    return isinstance(planned.layer, LabelledLayer) and not any(bottom in overwritten for bottom in node.bottoms)
