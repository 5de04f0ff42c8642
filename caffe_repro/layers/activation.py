"""Layers that act on each element alone."""

from caffe_repro.layers.base import Pointwise
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape


@register("ReLU", options="relu_param")
class ReLU(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        slope = self.options.negative_slope
        return [F.leaky_relu(bottom, slope) if slope else F.relu(bottom)]


@register("TanH")
class TanH(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [torch.tanh(bottom)]


@register("Dropout", options="dropout_param")
class Dropout(Pointwise):
    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if not 0 <= self.options.dropout_ratio < 1:
            raise self.error("dropout_ratio must be at least 0 and below 1", "dropout_ratio")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.dropout(bottom, self.options.dropout_ratio, self.training)]
