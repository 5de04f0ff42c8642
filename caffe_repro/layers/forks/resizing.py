"""Layers that enlarge a feature map: DeepLab's Interp and SegNet's Upsample."""

import math

from caffe_repro.layers.base import Layer
from caffe_repro.layers.lazy import F, Tensor
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, format_shape


@register("Interp", options="interp_param")
class Interp(Layer):
    """Bilinear, with the corner pixels aligned: a zoom of z takes n pixels to z(n - 1) + 1."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        return [(*bottom[:2], *self._sides(bottom))]

    def _sides(self, bottom: Shape) -> Shape:
        options = self.options
        for field in ("pad_beg", "pad_end"):
            if getattr(options, field) > 0:
                raise self.error(f"{field} crops, so it must be 0 or negative", field)
        cropped = [side + options.pad_beg + options.pad_end for side in bottom[2:]]
        if min(cropped) < 1:
            raise self.error(f"the pads leave nothing of bottom {self.describe_bottom(0, bottom)}", "pad_beg")
        by_size = [field for field in ("height", "width") if options.HasField(field)]
        by_factor = [field for field in ("shrink_factor", "zoom_factor") if options.HasField(field)]
        if len(by_size) != (0 if by_factor else 2):
            raise self.error("give either height and width, or zoom_factor, shrink_factor or both", "height")
        for field in by_size + by_factor:
            if getattr(options, field) < 1:
                raise self.error(f"{field} must be positive", field)
        if by_size:
            return options.height, options.width
        return tuple((side - 1) // options.shrink_factor * options.zoom_factor + 1 for side in cropped)

    def forward(self, bottom: Tensor) -> list[Tensor]:
        sides = self._sides(tuple(bottom.shape))
        if self.options.pad_beg or self.options.pad_end:
            kept = slice(-self.options.pad_beg, self.options.pad_end or None)
            bottom = bottom[:, :, kept, kept]
        return [F.interpolate(bottom, sides, mode="bilinear", align_corners=True)]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True


@register("Upsample", options="upsample_param", bottoms=range(1, 3))
class Upsample(Layer):
    """Undoes max pooling: each value goes to the position in the pooling layer's mask, and the rest are 0."""

    def top_shapes(self, bottom: Shape, mask: Shape | None = None) -> list[Shape]:
        if mask is None:
            raise self.error(
                "only SegNet's Upsample is supported, and its second bottom is a pooling mask",
                hint="forks differ on an Upsample with one bottom; docs/layers.md shows how to register yours",
            )
        self.require_4d(bottom)
        self.require_shape(1, mask, bottom)
        return [(*bottom[:2], *self._sides(bottom))]

    def _sides(self, bottom: Shape) -> Shape:
        options = self.options
        for stem in ("upsample", "scale"):
            if options.HasField(f"{stem}_h") != options.HasField(f"{stem}_w"):
                raise self.error(f"give both {stem}_h and {stem}_w, or neither", f"{stem}_h")
        if options.HasField("upsample_h"):
            return self._above_one("upsample_h"), self._above_one("upsample_w")
        if options.HasField("scale") and options.HasField("scale_h"):
            raise self.error("give either scale, or scale_h and scale_w", "scale")
        sides = []
        for axis, side in zip("hw", bottom[2:], strict=True):
            scale = self._above_one(f"scale_{axis}" if options.HasField("scale_h") else "scale")
            odd = getattr(options, f"pad_out_{axis}")
            if odd and scale != 2:
                raise self.error(f"pad_out_{axis} needs a scale of 2", f"pad_out_{axis}")
            sides.append(side * scale - odd)
        return tuple(sides)

    def _above_one(self, field: str) -> int:
        if getattr(self.options, field) < 2:
            raise self.error(f"{field} must be at least 2", field)
        return getattr(self.options, field)

    def forward(self, bottom: Tensor, mask: Tensor) -> list[Tensor]:
        sides = self._sides(tuple(bottom.shape))
        top = bottom.new_zeros(*bottom.shape[:2], *sides).flatten(2)
        positions = mask.flatten(2).long()
        with self.explaining_range(positions, math.prod(sides), "mask position", f"{format_shape(sides)} top"):
            return [top.scatter(2, positions, bottom.flatten(2)).unflatten(2, sides)]

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return True
