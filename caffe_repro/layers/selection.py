"""Layers that pick out values, or their places."""

import math

from caffe_repro.errors import counted
from caffe_repro.layers.base import Layer, Window
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape


@register("ArgMax", options="argmax_param")
class ArgMax(Layer):
    """With `axis`, gives indices or values. Without it, gives each sample's indices, and values too if asked."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 1)
        count, axis = self.require_positive("top_k"), self._axis(bottom)
        choices = math.prod(bottom[1:]) if axis is None else bottom[axis]
        if count > choices:
            raise self.error(f"top_k is {count}, but it has only {counted(choices, 'value')} to choose from", "top_k")
        if axis is None:
            return [(bottom[0], 1 + self.options.out_max_val, count, *[1] * (len(bottom) - 3))]
        return [(*bottom[:axis], count, *bottom[axis + 1 :])]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        axis = self._axis(bottom.shape)
        if axis is not None:
            indices, values = self._largest(bottom.detach(), axis)
            return [values if self.options.out_max_val else indices]
        indices, values = self._largest(bottom.detach().reshape(bottom.shape[0], 1, -1), 2)
        top = torch.cat([indices, values], 1) if self.options.out_max_val else indices
        return [top.reshape(*top.shape, *[1] * (bottom.ndim - 3))]

    def _largest(self, scores: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        # Caffe settles a tie for the highest index, and torch for the lowest.
        backwards = scores.flip(axis)
        if self.options.top_k == 1:
            values, places = backwards.max(axis, keepdim=True)
        else:
            ranked = backwards.sort(dim=axis, descending=True, stable=True)
            values, places = (part.narrow(axis, 0, self.options.top_k) for part in ranked)
        return (scores.shape[axis] - 1 - places).to(scores.dtype), values

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return () if self._axis(bottom) == 1 else None

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self._axis(bottom) != 0

    def _axis(self, bottom: Shape) -> int | None:
        return self.resolve_axis(self.options.axis, bottom) if self.options.HasField("axis") else None


@register("BatchReindex", bottoms=2)
class BatchReindex(Layer):
    breaks_in_place = True

    def top_shapes(self, bottom: Shape, indices: Shape) -> list[Shape]:
        self.require_axes(bottom, 1)
        if len(indices) != 1:
            raise self.error(f"the indices, {self.describe_bottom(1, indices)}, must have one axis")
        return [(*indices, *bottom[1:])]

    def forward(self, bottom: Tensor, indices: Tensor) -> list[Tensor]:
        rows = indices.long()
        with self.explaining_range(rows, bottom.shape[0], "index", "batch"):
            return [bottom.index_select(0, rows)]


@register("Filter", bottoms=at_least(2), tops=at_least(1))
class Filter(Layer):
    """Keeps the rows for which its last bottom is not zero. The planned shapes are those of keeping them all."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        *filtered, selector = bottoms
        if len(filtered) != len(self.node.tops):
            raise self.error("it needs one top for each bottom but the last")
        if not selector or math.prod(selector[1:]) != 1:
            raise self.error(
                f"the selector, {self.describe_bottom(len(filtered), selector)}, must have one value a row"
            )
        for index, bottom in enumerate(bottoms):
            if bottom[:1] != bottoms[0][:1]:
                raise self.mismatch(bottoms, index, "have the same number of rows")
        return filtered

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        rows = bottoms[-1].flatten().nonzero().flatten()  # waits for a GPU, as the tops' sizes depend on it
        return [bottom.index_select(0, rows) for bottom in bottoms[:-1]]
