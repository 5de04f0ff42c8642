"""Layers that add, multiply or reduce blobs."""

import operator
from functools import reduce

from caffe_repro.errors import counted
from caffe_repro.layers.base import BlobSpec, Layer, Pointwise
from caffe_repro.layers.fillers import given_or_constant
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape, enum_name, format_shape


@register("Eltwise", options="eltwise_param", bottoms=at_least(2))
class Eltwise(Pointwise):
    arithmetic = "any"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if len(self.options.coeff) not in (0, len(bottoms)):
            raise self.error(
                f"it has {counted(len(self.options.coeff), 'coeff value')} for {len(bottoms)} bottoms", "coeff"
            )
        if self.options.coeff and self._operation == "PROD":
            raise self.error("coeff does not go with PROD", "coeff")
        for index, bottom in enumerate(bottoms):
            if bottom != bottoms[0]:
                raise self.mismatch(bottoms, index, "have the same shape")
        return [bottoms[0]]

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        if self._operation == "PROD":
            return [reduce(operator.mul, bottoms)]
        if self._operation == "SUM":
            pairs = zip(bottoms, self.options.coeff or [1] * len(bottoms), strict=True)
            return [reduce(operator.add, (bottom if coeff == 1 else bottom * coeff for bottom, coeff in pairs))]
        if not any(bottom.requires_grad for bottom in bottoms):
            return [reduce(torch.maximum, bottoms)]
        # Torch would share a tie's gradient. Caffe gives it all to the second bottom, or to the earliest otherwise.
        top = bottoms[1]
        for bottom in (bottoms[0], *bottoms[2:]):
            top = torch.where((bottom > top) | bottom.isnan(), bottom, top)
        return [top]

    @property
    def breaks_in_place(self) -> bool:
        return self._operation != "PROD" or self.node.bottoms[0] in self.node.bottoms[2:]

    @property
    def _operation(self) -> str:
        return enum_name(self.options, "operation")


class _Broadcasting(Pointwise):
    """Combines its bottom with an operand that is lined up at `axis`: a second bottom, or else a blob."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        bottom, operand = bottoms[0], self.operand_shape(*bottoms)
        if operand and bottom[self.resolve_axis(self.options.axis, bottom) :][: len(operand)] != operand:
            raise self.mismatch(bottoms, 1, f"agree from axis {self.options.axis} of the first")
        return [bottom]

    def operand_shape(self, *bottoms: Shape) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1]
        rest, count = bottoms[0][self.resolve_axis(self.options.axis, bottoms[0]) :], self.options.num_axes
        if not -1 <= count <= len(rest):
            raise self.error(f"num_axes {count} does not fit a bottom of shape {format_shape(bottoms[0])}", "num_axes")
        return rest if count == -1 else rest[:count]

    def lined_up(self, operand: Tensor, bottom: Tensor) -> Tensor:
        trailing = bottom.ndim - self.options.axis % bottom.ndim - operand.ndim if operand.ndim else 0
        return operand.reshape(*operand.shape, *[1] * trailing) if trailing else operand

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        spans_batch = bool(self.operand_shape(*bottoms)) and self.resolve_axis(self.options.axis, bottoms[0]) == 0
        if len(bottoms) == 2:
            return spans_batch and not self.blob_specs(*bottoms)
        return not spans_batch


@register("Scale", options="scale_param", bottoms=range(1, 3))
class Scale(_Broadcasting):
    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        shape = self.operand_shape(*bottoms)
        scale = [BlobSpec("scale", shape, given_or_constant(self.options, 1))] if len(bottoms) == 1 else []
        return [*scale, BlobSpec("bias", shape, self.options.bias_filler)] if self.options.bias_term else scale

    def forward(self, bottom: Tensor, scale: Tensor, *, bias: Tensor | None = None) -> list[Tensor]:
        top = bottom * self.lined_up(scale, bottom)
        return [top if bias is None else top + self.lined_up(bias, bottom)]


@register("Bias", options="bias_param", bottoms=range(1, 3))
class Bias(_Broadcasting):
    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        return [BlobSpec("bias", self.operand_shape(*bottoms), self.options.filler)] if len(bottoms) == 1 else []

    def forward(self, bottom: Tensor, bias: Tensor) -> list[Tensor]:
        return [bottom + self.lined_up(bias, bottom)]


@register("Reduction", options="reduction_param")
class Reduction(Layer):
    """Over all the axes from `axis` on."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        return [bottom[: self.resolve_axis(self.options.axis, bottom)]]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        operation, terms = enum_name(self.options, "operation"), bottom.flatten(self.options.axis)
        if operation in ("ASUM", "SUMSQ"):
            terms = terms.abs() if operation == "ASUM" else terms.square()
        top = terms.mean(-1) if operation == "MEAN" else terms.sum(-1)
        return [top if self.options.coeff == 1 else top * self.options.coeff]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self.resolve_axis(self.options.axis, bottom) > 0
