"""Convolution, its transpose and Im2col, over any number of spatial axes."""

import math
from dataclasses import dataclass

from caffe_repro.errors import counted
from caffe_repro.layers import sliding
from caffe_repro.layers.base import BlobSpec, Layer, Window
from caffe_repro.layers.inner_product import weight_and_bias
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape, format_shape

_VECTOR_CHANNELS = 16


@dataclass(frozen=True)
class Geometry:
    """Every field but `axis` has one entry per spatial axis."""

    axis: int  # of the channels; earlier axes are batch, later ones spatial
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def extents(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_sides(self, sides: Shape) -> Shape:
        # C's division truncates toward zero, so a kernel that overhangs by less than a stride still fits once.
        spans = (side + 2 * pad - extent for side, pad, extent in zip(sides, self.pad, self.extents, strict=True))
        return tuple(int(span / stride) + 1 for span, stride in zip(spans, self.stride, strict=True))

    def transposed_sides(self, sides: Shape) -> Shape:
        sizes = zip(sides, self.stride, self.extents, self.pad, strict=True)
        return tuple(stride * (side - 1) + extent - 2 * pad for side, stride, extent, pad in sizes)

    def overhangs(self, sides: Shape) -> Shape:
        return tuple(max(0, e - side - 2 * p) for side, p, e in zip(sides, self.pad, self.extents, strict=True))


class SlidingLayer(Layer):
    """Reads the geometry in convolution_param."""

    geometry: Geometry  # set by top_shapes, which always runs first

    def read_geometry(self, bottom: Shape) -> Geometry:
        axis = self.resolve_axis(self.options.axis, bottom)
        axes = len(bottom) - axis - 1
        self.geometry = Geometry(
            axis,
            kernel=self._per_axis("kernel_size", "kernel", 0, axes),
            stride=self._per_axis("stride", "stride", 1, axes),
            pad=self._per_axis("pad", "pad", 0, axes),
            dilation=self._per_axis("dilation", None, 1, axes),
        )
        for field, values in (
            ("kernel_size", self.geometry.kernel),
            ("stride", self.geometry.stride),
            ("dilation", self.geometry.dilation),
        ):
            if 0 in values:
                raise self.error(f"{field} is missing or 0", field, hint="set it in convolution_param")
        return self.geometry

    def _per_axis(self, field: str, stem: str | None, default: int, axes: int) -> Shape:
        values = tuple(getattr(self.options, field))
        if stem and (self.options.HasField(f"{stem}_h") or self.options.HasField(f"{stem}_w")):
            if values or axes != 2:
                raise self.error(f"{stem}_h and {stem}_w are for 2-D input, and replace {field}", f"{stem}_h")
            return getattr(self.options, f"{stem}_h"), getattr(self.options, f"{stem}_w")
        if len(values) not in (0, 1, axes):
            raise self.error(f"{field} has {len(values)} values for {counted(axes, 'spatial axis')}", field)
        return values if len(values) == axes else (values or (default,)) * axes

    def top_sides(self, bottom: Shape) -> Shape:
        sides = self.geometry.output_sides(bottom[self.geometry.axis + 1 :])
        if min(sides, default=1) < 1:
            kernel = format_shape(self.geometry.extents)
            raise self.error(
                f"a {kernel} kernel does not fit in bottom {self.describe_bottom(0, bottom)}", "kernel_size"
            )
        return sides

    def windows(self, *bottoms: Shape) -> tuple[Window, ...] | None:
        return tuple(map(Window, self.geometry.extents, self.geometry.stride)) if self.geometry.axis == 1 else None

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return self.geometry.axis > 0


class _Filtering(SlidingLayer):
    """Each bottom goes through the same weights to its own top."""

    arithmetic = "matrix"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        bottom = bottoms[0]
        if len(bottoms) != len(self.node.tops) or len(set(bottoms)) > 1:
            raise self.error("it needs one top per bottom, and bottoms of one shape")
        axis = self.read_geometry(bottom).axis
        channels, outputs, group = bottom[axis], self.require_positive("num_output"), self.options.group
        if not group or channels % group or outputs % group:
            problem = f"group {group} must divide {counted(channels, 'channel')} and {counted(outputs, 'output')}"
            raise self.error(problem, "group")
        return [(*bottom[:axis], outputs, *self.top_sides(bottom))] * len(bottoms)

    def forward(self, *bottoms: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        axis = self.geometry.axis
        if self.needs_channels_first(weight.shape) and torch.is_grad_enabled():
            bottoms = tuple(bottom.clone(memory_format=torch.contiguous_format) for bottom in bottoms)
        if axis == 1:
            return [self.filtered(bottom, weight, bias) for bottom in bottoms]
        tops = (self.filtered(bottom.reshape(-1, *bottom.shape[axis:]), weight, bias) for bottom in bottoms)
        return [top.reshape(*bottoms[0].shape[:axis], *top.shape[1:]) for top in tops]

    def filtered(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def needs_channels_first(self, weight: Shape) -> bool:
        """Given channels-last input, torch's CPU backward pass for these kernels writes outside its memory."""
        return weight[1] < _VECTOR_CHANNELS and set(self.geometry.kernel) == {1} and set(self.geometry.stride) != {1}

    @property
    def breaks_in_place(self) -> bool:
        # Any other kernel works on a copy of the bottom.
        geometry = self.geometry
        return set(geometry.kernel + geometry.stride) <= {1} and not any(geometry.pad)


@register("Convolution", options="convolution_param", bottoms=at_least(1), tops=at_least(1))
class Convolution(_Filtering):
    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        inputs = bottoms[0][self.geometry.axis] // self.options.group
        return weight_and_bias(self.options, (self.options.num_output, inputs, *self.geometry.kernel))

    def filtered(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self.geometry
        batch = sliding.padded(batch, [(0, extra) for extra in geometry.overhangs(tuple(batch.shape[2:]))])
        return sliding.convolve(
            batch, weight, bias, geometry.stride, geometry.pad, geometry.dilation, self.options.group
        )

    def multiply_accumulates(self, *bottoms: Shape) -> int:
        per_output = math.prod(self.blob_specs(*bottoms)[0].shape[1:])
        return per_output * sum(map(math.prod, self.top_shapes(*bottoms)))


@register("Deconvolution", options="convolution_param", bottoms=at_least(1), tops=at_least(1))
class Deconvolution(_Filtering):
    def top_sides(self, bottom: Shape) -> Shape:
        sides = self.geometry.transposed_sides(bottom[self.geometry.axis + 1 :])
        if min(sides, default=1) < 1:
            raise self.error(f"pad leaves nothing of bottom {self.describe_bottom(0, bottom)}", "pad")
        return sides

    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        outputs = self.options.num_output // self.options.group
        return weight_and_bias(self.options, (bottoms[0][self.geometry.axis], outputs, *self.geometry.kernel))

    def filtered(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self.geometry
        return sliding.deconvolve(
            batch, weight, bias, geometry.stride, geometry.pad, geometry.dilation, self.options.group
        )

    def multiply_accumulates(self, *bottoms: Shape) -> int:
        per_input = math.prod(self.blob_specs(*bottoms)[0].shape[1:])
        return per_input * sum(map(math.prod, bottoms))

    def windows(self, *bottoms: Shape) -> tuple[Window, ...] | None:
        # A larger stride steps by a fraction of a position, which a Window cannot say.
        return super().windows(*bottoms) if set(self.geometry.stride) <= {1} else None


@register("Im2col", options="convolution_param")
class Im2col(SlidingLayer):
    """Lays each window's values out along the channel axis."""

    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        geometry = self.read_geometry(bottom)
        if not geometry.kernel:
            raise self.error(f"bottom {self.describe_bottom(0, bottom)} has no axis after its channels", "axis")
        channels = bottom[geometry.axis] * math.prod(geometry.kernel)
        return [(*bottom[: geometry.axis], channels, *self.top_sides(bottom))]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        geometry, first = self.geometry, self.geometry.axis + 1
        extras = geometry.overhangs(tuple(bottom.shape[first:]))
        windows = sliding.padded(bottom, [(pad, pad + extra) for pad, extra in zip(geometry.pad, extras, strict=True)])
        sizes = zip(geometry.extents, geometry.stride, geometry.dilation, strict=True)
        for axis, (extent, stride, dilation) in enumerate(sizes, first):
            windows = windows.unfold(axis, extent, stride)[..., ::dilation]
        spatial, within = range(first, bottom.ndim), range(bottom.ndim, windows.ndim)
        return [windows.permute(*range(first), *within, *spatial).flatten(geometry.axis, bottom.ndim - 1)]
