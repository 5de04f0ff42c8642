"""Fully connected layers, over values or over one-hot indices."""

import math

from caffe_repro.layers.base import BlobSpec, Layer, Window
from caffe_repro.layers.lazy import F, Tensor
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Message, Shape


def weight_and_bias(options: Message, weight_shape: Shape) -> list[BlobSpec]:
    weight = BlobSpec("weight", weight_shape, options.weight_filler)
    bias = BlobSpec("bias", (options.num_output,), options.bias_filler)
    return [weight, bias] if options.bias_term else [weight]


@register("InnerProduct", options="inner_product_param")
class InnerProduct(Layer):
    """An affine map of all axes from `axis` on; earlier axes are kept."""

    arithmetic = "matrix"
    breaks_in_place = True

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        return [(*bottom[: self._axis(bottom)], self.require_positive("num_output"))]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        shape = (self.options.num_output, math.prod(bottom[self._axis(bottom) :]))
        return weight_and_bias(self.options, shape[::-1] if self.options.transpose else shape)

    def forward(self, bottom: Tensor, *, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        rows = bottom.flatten(self.options.axis)
        return [F.linear(rows, weight.t() if self.options.transpose else weight, bias)]

    def multiply_accumulates(self, bottom: Shape) -> int:
        return math.prod(bottom) * self.options.num_output

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return tuple(Window(side, 1) for side in bottom[2:]) if self._axis(bottom) == 1 else None

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self._axis(bottom) > 0

    def _axis(self, bottom: Shape) -> int:
        return self.resolve_axis(self.options.axis, bottom)


@register("Embed", options="embed_param")
class Embed(Layer):
    """Its arithmetic stays in float32, since bf16 cannot hold an index above 256."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_positive("input_dim")
        return [(*bottom, self.require_positive("num_output"))]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        return weight_and_bias(self.options, (self.options.input_dim, self.options.num_output))

    def forward(self, bottom: Tensor, *, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        indices = bottom.long()
        with self.explaining_range(indices, self.options.input_dim, "index", "rows of its weights"):
            rows = F.embedding(indices, weight)
        return [rows if bias is None else rows + bias]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return bool(bottom)
