"""Runs images of different sizes as one padded batch, with the results that each would have had alone.

A GPU needs large batches and few shapes. Each layer's output is zeroed beyond the image's own
extent, so the next convolution sees there exactly the zeros of its own padding.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caffe_repro.fast.module import FastNet
from caffe_repro.graph.ir import Value
from caffe_repro.layers.base import Pointwise
from caffe_repro.layers.pooling import Pooling
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.net.program import Step
from caffe_repro.proto.schema import enum_name

Size = tuple[int, int]


def tolerates_padding(plan: Plan) -> bool:
    non_negative: set[Value] = set()
    for planned in plan.layers:
        if not _ignores_zeros_beyond_the_edge(planned, non_negative):
            return False
        node = planned.node
        is_relu = node.type == "ReLU" and not planned.layer.options.negative_slope
        if is_relu or (node.type in ("Pooling", "LRN", "Dropout") and node.bottoms[0] in non_negative):
            non_negative.update(node.tops)
    return True


def _ignores_zeros_beyond_the_edge(planned: PlannedLayer, non_negative: set[Value]) -> bool:
    layer = planned.layer
    if isinstance(layer, Pooling):
        is_local_maximum = enum_name(layer.options, "pool") == "MAX" and not layer.options.global_pooling
        return is_local_maximum and layer.node.bottoms[0] in non_negative
    return isinstance(layer, Source | Pointwise) or layer.node.type in ("Convolution", "LRN", "Bias")


class DenseNet(FastNet):
    """A fully convolutional net with one input and one output."""

    def __init__(self, *arguments: Any, **keywords: Any):
        super().__init__(*arguments, **keywords)
        self._rows = {value: row for row, value in enumerate(self.plan.shapes)}
        self._extents_by_size: dict[Size, list[tuple[int, ...]]] = {}
        self._extents = self._smallest = torch.empty(0)  # by value, sample and axis

    def averaged(self, batch: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Each image's output, averaged over its own positions. Images stand at the top left of the batch."""
        maps = self.maps(batch, sizes)
        return maps.sum((2, 3)) / self._extents[self._rows[self.plan.graph.outputs[0]]].prod(1, keepdim=True)

    def maps(self, batch: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Zero beyond each image's own positions. Padding in `batch` is overwritten."""
        ((name, value),), (output,) = self.plan.inputs.items(), self.plan.graph.outputs
        extents = torch.tensor([self._extents_of(size) for size in sizes]).transpose(0, 1)
        self._smallest = extents.amin(1)
        self.may_split = set(sizes) == {batch.shape[2:]}  # clearing knows each image by its place in the whole batch
        self._extents = (extents.pin_memory() if batch.is_cuda else extents).to(batch.device, non_blocking=True)
        return self.compute({name: self._cleared(batch, value)}, [output])[output]

    def steps(self, keep: Collection[Value]) -> list[Step]:
        # Padding must be cleared before anything slides over it, so no fused step may go on past such a value.
        slid_over = [node.bottoms[0] for node in self.plan.graph.nodes if node.type in ("Pooling", "Convolution")]
        return [self._clearing(step) for step in self.fused_steps({*keep, *slid_over})]

    def _clearing(self, step: Step) -> Step:
        def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
            return [self._cleared(*pair) for pair in zip(step.compute(bottoms, params), step.tops, strict=True)]

        return replace(step, compute=compute)

    def _cleared(self, tensor: Tensor, value: Value) -> Tensor:
        """Touches only the strip that some image does not reach."""
        row = self._rows[value]
        for axis, start in enumerate(self._smallest[row].tolist()):
            if (length := tensor.shape[2 + axis] - start) > 0:
                positions = torch.arange(start, start + length, device=tensor.device)
                outside = positions >= self._extents[row, :, axis, None]
                mask = outside[:, None, :, None] if axis == 0 else outside[:, None, None, :]
                tensor.narrow(2 + axis, start, length).masked_fill_(mask, 0)
        return tensor

    def _extents_of(self, size: Size) -> list[tuple[int, ...]]:
        if size not in self._extents_by_size:
            ((name, value),) = self.plan.inputs.items()
            shapes = self.plan.shapes_for({name: (1, self.plan.shapes[value][1], *size)})
            self._extents_by_size[size] = [shapes[value][2:] for value in self._rows]
        return self._extents_by_size[size]
