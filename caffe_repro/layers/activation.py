"""Layers that act on each element alone."""

import math

from caffe_repro.layers.base import BlobSpec, Pointwise
from caffe_repro.layers.fillers import given_or_constant
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape


def _affine(bottom: Tensor, scale: float, shift: float) -> Tensor:
    """Leaves out the steps that do nothing, so that an export reads well."""
    scaled = bottom if scale == 1 else bottom * scale
    return scaled + shift if shift else scaled


@register("ReLU", options="relu_param")
class ReLU(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        slope = self.options.negative_slope
        return [F.leaky_relu(bottom, slope) if slope else F.relu(bottom)]


@register("PReLU", options="prelu_param")
class PReLU(Pointwise):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 2)
        return [bottom]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        shape = () if self.options.channel_shared else (bottom[1],)
        return [BlobSpec("slope", shape, given_or_constant(self.options, 0.25))]

    def forward(self, bottom: Tensor, *, slope: Tensor) -> list[Tensor]:
        return [F.prelu(bottom, slope)]


@register("ELU", options="elu_param")
class ELU(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.elu(bottom, self.options.alpha)]


@register("Sigmoid")
class Sigmoid(Pointwise):
    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [torch.sigmoid(bottom)]


@register("TanH")
class TanH(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [torch.tanh(bottom)]


@register("Swish", options="swish_param")
class Swish(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        beta = self.options.beta
        return [F.silu(bottom) if beta == 1 else bottom * torch.sigmoid(bottom * beta)]


@register("AbsVal")
class AbsVal(Pointwise):
    arithmetic = "any"

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [torch.abs(bottom)]


@register("BNLL")
class BNLL(Pointwise):
    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.softplus(bottom)]


@register("Clip", options="clip_param")
class Clip(Pointwise):
    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if not self.options.IsInitialized():
            raise self.error("both min and max must be given", "min", hint="set them in clip_param")
        if self.options.min > self.options.max:
            raise self.error("min is above max", "min")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        top = torch.clamp(bottom, self.options.min, self.options.max)
        # Caffe passes the gradient at the bounds themselves, which not every version of torch does.
        return [torch.where(top == bottom, bottom, top) if bottom.requires_grad else top]


@register("Threshold", options="threshold_param")
class Threshold(Pointwise):
    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [(bottom > self.options.threshold).to(bottom.dtype)]


@register("Power", options="power_param")
class Power(Pointwise):
    def forward(self, bottom: Tensor) -> list[Tensor]:
        power, scale = self.options.power, self.options.scale
        # With a scale of 0 the top is a constant, whose gradient must not be 0 times infinity.
        base = _affine(bottom if scale else torch.zeros_like(bottom), scale, self.options.shift)
        return [base if power == 1 else torch.pow(base, power)]


class _WithBase(Pointwise):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if self.options.base != -1 and not 0 < self.options.base < math.inf:
            raise self.error("base must be positive, or -1 for e", "base")
        return [bottom]

    @property
    def log_of_base(self) -> float:
        return 1.0 if self.options.base == -1 else math.log(self.options.base)


@register("Exp", options="exp_param")
class Exp(_WithBase):
    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [
            torch.exp(_affine(bottom, self.options.scale * self.log_of_base, self.options.shift * self.log_of_base))
        ]


@register("Log", options="log_param")
class Log(_WithBase):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if self.options.base == 1:
            raise self.error("there are no logarithms to base 1", "base")
        return super().top_shapes(bottom)

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [_affine(torch.log(_affine(bottom, self.options.scale, self.options.shift)), 1 / self.log_of_base, 0)]


@register("Dropout", options="dropout_param")
class Dropout(Pointwise):
    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if not 0 <= self.options.dropout_ratio < 1:
            raise self.error("dropout_ratio must be at least 0 and below 1", "dropout_ratio")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.dropout(bottom, self.options.dropout_ratio, self.training)]

    @property
    def is_random(self) -> bool:
        return self.training and self.options.dropout_ratio > 0
