"""Losses that compare two blobs value by value."""

import math

from caffe_repro.layers.base import Layer, with_gradient_of
from caffe_repro.layers.lazy import F, Tensor
from caffe_repro.layers.loss import counted_among, ignored_label_of, is_plain_mean, normalization_of, normalized
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape

_DISTANCE_GUARD = 1e-4  # Caffe adds it to the distance that divides the contrastive gradient


class _TargetLoss(Layer):
    default_loss_weight = 1.0

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.require_axes(bottoms[0], 1)
        if bottoms[0][:1] != bottoms[1][:1] or math.prod(bottoms[0]) != math.prod(bottoms[1]):
            raise self.mismatch(bottoms, 1, "have the same number of rows and of values")
        return [()]

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return True


@register("EuclideanLoss", bottoms=2)
class EuclideanLoss(_TargetLoss):
    def forward(self, values: Tensor, targets: Tensor) -> list[Tensor]:
        return [(values - targets.reshape(values.shape)).square().sum() / (2 * values.shape[0])]


@register("SigmoidCrossEntropyLoss", options="loss_param", bottoms=2)
class SigmoidCrossEntropyLoss(_TargetLoss):
    def forward(self, logits: Tensor, targets: Tensor) -> list[Tensor]:
        targets = targets.detach().reshape(logits.shape)
        terms = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return [normalized(terms, counted_among(targets, ignored_label_of(self.options)), self._normalization)]

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return is_plain_mean(self._normalization, ignored_label_of(self.options))

    @property
    def _normalization(self) -> str:
        return normalization_of(self.options, "BATCH_SIZE")


@register("ContrastiveLoss", options="contrastive_loss_param", bottoms=3)
class ContrastiveLoss(_TargetLoss):
    """Pulls a pair together where the third bottom is not zero, and otherwise pushes it out to the margin."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        tops = super().top_shapes(*bottoms)
        if math.prod(bottoms[2]) != bottoms[0][0]:
            raise self.error(f"the flags, {self.describe_bottom(2, bottoms[2])}, must be one for each pair")
        return tops

    def forward(self, first: Tensor, second: Tensor, similar: Tensor) -> list[Tensor]:
        squared = (first - second.reshape(first.shape)).reshape(first.shape[0], -1).square().sum(1)
        if self.options.legacy_version:
            apart = F.relu(self.options.margin - squared)
        else:
            distance = squared.detach().sqrt()
            distance = with_gradient_of(distance, squared / (2 * (distance + _DISTANCE_GUARD)))
            apart = F.relu(self.options.margin - distance).square()
        return [squared.where(similar.flatten().long() != 0, apart).mean() / 2]
