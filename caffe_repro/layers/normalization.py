"""Layers that rescale values by their neighbours."""

from caffe_repro.layers.base import Layer, Window
from caffe_repro.layers.lazy import F, Tensor
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, enum_name


@register("LRN", options="lrn_param")
class LRN(Layer):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        if self.options.local_size % 2 == 0:
            raise self.error("local_size must be odd", "local_size")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        size, alpha, beta = self.options.local_size, self.options.alpha, self.options.beta
        if self._across_channels:
            return [F.local_response_norm(bottom, size, alpha, beta, self.options.k)]
        # Within a channel Caffe ignores k, and trained models rely on that.
        mean_square = F.avg_pool2d(bottom.square(), size, 1, size // 2)
        return [bottom * (1 + alpha * mean_square).pow(-beta)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return () if self._across_channels else (Window(self.options.local_size, 1),) * 2

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True

    @property
    def _across_channels(self) -> bool:
        return enum_name(self.options, "norm_region") == "ACROSS_CHANNELS"


@register("Softmax", options="softmax_param")
class Softmax(Layer):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.resolve_axis(self.options.axis, bottom)
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.softmax(bottom, self.options.axis)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return () if self.resolve_axis(self.options.axis, bottom) == 1 else None

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self.resolve_axis(self.options.axis, bottom) > 0
