"""Layers that make their tops from nothing but their own definition."""

from caffe_repro.layers.base import BlobSpec, Layer
from caffe_repro.layers.fillers import check_filler, filled
from caffe_repro.layers.lazy import Tensor
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message, Shape

_LEGACY_DIMS = ("num", "channels", "height", "width")


@register("Parameter", options="parameter_param", bottoms=0)
class Parameter(Layer):
    """Its top is a learnable blob."""

    def top_shapes(self) -> list[Shape]:
        return [tuple(self.options.shape.dim)]

    def blob_specs(self) -> list[BlobSpec]:
        return [BlobSpec("value", self.top_shapes()[0])]

    def forward(self, *, value: Tensor) -> list[Tensor]:
        return [value]

    def relies_on_top(self) -> bool:
        return True


@register("DummyData", options="dummy_data_param", bottoms=0, tops=at_least(1))
class DummyData(Layer):
    """Fills its tops anew on each pass."""

    def top_shapes(self) -> list[Shape]:
        if not any(getattr(self.options, field) for field in _LEGACY_DIMS):
            shapes = [tuple(shape.dim) for shape in self.for_each_top("shape")]
        elif self.options.shape:
            raise self.error("both shape and num, channels, height or width are given", "shape", hint="keep shape")
        else:
            shapes = list(zip(*map(self.for_each_top, _LEGACY_DIMS), strict=True))
        for filler, shape in zip(self.fillers, shapes, strict=True):
            check_filler(filler, shape, self.node.origin)
        return shapes

    def forward(self) -> list[Tensor]:
        return list(map(filled, self.fillers, self.top_shapes()))

    def relies_on_top(self) -> bool:
        return any(filler.type == "constant" for filler in self.fillers)  # Caffe runs those only once

    @property
    def is_random(self) -> bool:
        return any(filler.type not in ("constant", "bilinear") for filler in self.fillers)

    @property
    def fillers(self) -> list[Message]:
        if not self.options.data_filler:
            return [schema.FillerParameter()] * len(self.node.tops)
        return self.for_each_top("data_filler")
