"""Layers that move values about without changing them."""

import math
from itertools import pairwise

from caffe_repro.errors import counted
from caffe_repro.layers.base import Layer, Pointwise, Window
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape, format_shape


class _Moving(Layer):
    arithmetic = "any"

    def axis_in(self, bottom: Shape) -> int:
        return self.resolve_axis(self.options.axis, bottom)

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return self.axis_in(bottoms[0]) > 0


class _AlongOneAxis(_Moving):
    old_axis_field = "axis"

    def axis_in(self, bottom: Shape) -> int:
        field = self.old_axis_field if self.options.HasField(self.old_axis_field) else "axis"
        if field != "axis" and self.options.HasField("axis"):
            raise self.error(f"both axis and its old name {field} are given", field, hint="keep axis")
        return self.resolve_axis(getattr(self.options, field), bottom, field)

    def windows(self, *bottoms: Shape) -> tuple[Window, ...] | None:
        return () if self.axis_in(bottoms[0]) < 2 else None


def _with_side(shape: Shape, axis: int, side: int) -> Shape:
    return (*shape[:axis], side, *shape[axis + 1 :])


@register("Concat", options="concat_param", bottoms=at_least(1))
class Concat(_AlongOneAxis):
    old_axis_field = "concat_dim"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        axis = self.axis_in(bottoms[0])
        for index, bottom in enumerate(bottoms):
            if len(bottom) != len(bottoms[0]) or _with_side(bottom, axis, 0) != _with_side(bottoms[0], axis, 0):
                raise self.mismatch(bottoms, index, f"agree on every axis but {axis}")
        return [_with_side(bottoms[0], axis, sum(bottom[axis] for bottom in bottoms))]

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return [torch.cat(bottoms, self.axis_in(bottoms[0].shape))]

    @property
    def shares_memory(self) -> bool:
        return len(self.node.bottoms) == 1


@register("Slice", options="slice_param", tops=at_least(1))
class Slice(_AlongOneAxis):
    old_axis_field = "slice_dim"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        axis, points, tops = self.axis_in(bottom), self.options.slice_point, len(self.node.tops)
        if points and len(points) != tops - 1:
            raise self.error(f"it has {counted(len(points), 'slice point')} for {counted(tops, 'top')}", "slice_point")
        if not points and bottom[axis] % tops:
            raise self.error(f"axis {axis} of bottom {self.describe_bottom(0, bottom)} does not divide by {tops} tops")
        bounds = [0, *points, bottom[axis]]
        if points and any(start >= stop for start, stop in pairwise(bounds)):
            raise self.error(f"slice points must rise, and lie between 0 and {bottom[axis]}", "slice_point")
        sides = [stop - start for start, stop in pairwise(bounds)] if points else [bottom[axis] // tops] * tops
        return [_with_side(bottom, axis, side) for side in sides]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        axis, points = self.axis_in(bottom.shape), list(self.options.slice_point)
        return list(
            torch.tensor_split(bottom, points, axis) if points else torch.chunk(bottom, len(self.node.tops), axis)
        )

    @property
    def shares_memory(self) -> bool:
        return len(self.node.tops) == 1


@register("Tile", options="tile_param")
class Tile(_AlongOneAxis):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        axis = self.axis_in(bottom)
        return [_with_side(bottom, axis, bottom[axis] * self.require_positive("tiles"))]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom.repeat(_with_side((1,) * bottom.ndim, self.axis_in(bottom.shape), self.options.tiles))]


@register("Flatten", options="flatten_param")
class Flatten(_Moving):
    shares_memory = True

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        start, stop = self.axis_in(bottom), self.resolve_axis(self.options.end_axis, bottom, "end_axis") + 1
        if stop <= start:
            raise self.error("end_axis comes before axis", "end_axis")
        return [(*bottom[:start], math.prod(bottom[start:stop]), *bottom[stop:])]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom.flatten(self.options.axis, self.options.end_axis)]


@register("Reshape", options="reshape_param")
class Reshape(_Moving):
    shares_memory = True

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        dims = list(self.options.shape.dim)
        if min(dims, default=0) < -1 or dims.count(-1) > 1:
            raise self.error("each dim must be positive, 0 to copy the bottom's, or (once) -1 for the rest", "shape")
        pattern = self._pattern(bottom)
        known = math.prod(side for side in pattern if side != -1)
        top = tuple(math.prod(bottom) // (known or 1) if side == -1 else side for side in pattern)
        if math.prod(top) != math.prod(bottom):
            raise self.error(
                f"bottom {self.describe_bottom(0, bottom)} cannot take the shape {format_shape(pattern)}",
                "shape",
                hint="a dim of 0 copies the bottom's, so that any batch size works",
            )
        return [top]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom.reshape(self._pattern(bottom.shape))]

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        (bottom,) = bottoms
        is_written_out = self._start(bottom) == 0 and max(self.options.shape.dim[:1], default=1) > 0
        return bool(bottom) and not is_written_out and self.top_shapes(bottom)[0][:1] == bottom[:1]

    def _start(self, bottom: Shape) -> int:
        """There is one more place than there are axes, so -1 means after the last."""
        return self.options.axis if self.options.axis >= 0 else len(bottom) + 1 + self.options.axis

    def _pattern(self, bottom: Shape) -> Shape:
        """The top's shape, with any -1 left in."""
        start, count = self._start(bottom), self.options.num_axes
        stop = len(bottom) if count == -1 else start + count
        if not 0 <= start <= stop <= len(bottom):
            raise self.error(f"axis and num_axes reach outside bottom {self.describe_bottom(0, bottom)}", "axis")
        dims = list(enumerate(self.options.shape.dim, start))
        if any(dim == 0 and axis >= len(bottom) for axis, dim in dims):
            raise self.error(f"a dim of 0 has no axis to copy in bottom {self.describe_bottom(0, bottom)}", "shape")
        return (*bottom[:start], *(dim or bottom[axis] for axis, dim in dims), *bottom[stop:])


@register("Crop", options="crop_param", bottoms=2)
class Crop(_Moving):
    """Cuts its first bottom to the size of its second, on every axis from `axis` on."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        bottom, model = bottoms
        if len(bottom) != len(model):
            raise self.mismatch(bottoms, 1, "have the same number of axes")
        for axis, offset in self._offsets(bottom):
            if offset + model[axis] > bottom[axis]:
                raise self.error(
                    f"on axis {axis}, {self.describe_bottom(1, model)} at offset {offset} does not fit in "
                    f"{self.describe_bottom(0, bottom)}",
                    "offset",
                )
        return [(*bottom[: self.axis_in(bottom)], *model[self.axis_in(bottom) :])]

    def forward(self, bottom: Tensor, model: Tensor) -> list[Tensor]:
        for axis, offset in self._offsets(bottom.shape):
            bottom = bottom.narrow(axis, offset, model.shape[axis])
        return [bottom]

    def windows(self, *bottoms: Shape) -> tuple[Window, ...] | None:
        return ()

    def _offsets(self, bottom: Shape) -> list[tuple[int, int]]:
        axes, offsets = range(self.axis_in(bottom), len(bottom)), list(self.options.offset) or [0]
        if len(offsets) not in (1, len(axes)):
            raise self.error(f"it has {len(offsets)} offsets for {counted(len(axes), 'cropped axis')}", "offset")
        return list(zip(axes, offsets * len(axes), strict=False))


@register("Split", tops=at_least(1))
class Split(Pointwise):
    arithmetic = "any"
    shares_memory = True

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        return [bottom] * len(self.node.tops)

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom] * len(self.node.tops)
