"""Losses and accuracy over class labels."""

import math

from caffe_repro.layers.base import Layer
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Message, Shape, enum_name

_LARGEST_LOSS_TERM = -math.log(1.17549435e-38)  # Caffe takes the log of at least FLT_MIN


class LabelledLayer(Layer):
    """Compares class scores in its first bottom with labels in its second."""

    @property
    def class_axis(self) -> int:
        return self.options.axis

    @property
    def ignored_label(self) -> int | None:
        holder = self.node.definition.loss_param
        return holder.ignore_label if holder.HasField("ignore_label") else None

    def classes(self, scores: Shape) -> int:
        return scores[self.resolve_axis(self.class_axis, scores)]

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        if math.prod(labels) * self.classes(scores) != math.prod(scores):
            raise self.error(
                f"scores {self.describe_bottom(0, scores)} need one label per position, "
                f"but the labels are {self.describe_bottom(1, labels)}"
            )
        return [()]

    def aligned(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scores as (outer, classes, inner); indices, and which of them count, as (outer, 1, inner)."""
        axis = self.class_axis % scores.ndim
        scores = scores.reshape(-1, scores.shape[axis], math.prod(scores.shape[axis + 1 :]))
        indices = labels.reshape(-1, 1, scores.shape[2]).long()
        counted = (
            torch.ones_like(indices, dtype=torch.bool) if self.ignored_label is None else indices != self.ignored_label
        )
        indices = indices * counted
        # On a GPU this check would stall the host. There the feed checks labels, and gather asserts.
        if indices.device.type == "cpu" and (wrong := indices[(indices < 0) | (indices >= scores.shape[1])]).numel():
            raise self.error(f"label {wrong[0]} is outside the classes, 0 to {scores.shape[1] - 1}")
        return scores, indices, counted


def normalization_of(loss_param: Message, default: str) -> str:
    if loss_param.HasField("normalization"):
        return enum_name(loss_param, "normalization")
    if loss_param.HasField("normalize"):
        return "VALID" if loss_param.normalize else "BATCH_SIZE"
    return default


def normalized(terms: Tensor, counted: Tensor, normalization: str) -> Tensor:
    """The sum of the terms that count, over Caffe's divisor. Axis 0 is the batch."""
    total = torch.where(counted, terms, 0).sum()
    if normalization == "VALID":
        return total / counted.sum().clamp(min=1)
    return total / {"FULL": terms.numel(), "BATCH_SIZE": terms.shape[0], "NONE": 1}[normalization]


@register("SoftmaxWithLoss", options="softmax_param", bottoms=2)
class SoftmaxWithLoss(LabelledLayer):
    default_loss_weight = 1.0

    def forward(self, scores: Tensor, labels: Tensor) -> list[Tensor]:
        scores, indices, counted = self.aligned(scores, labels)
        terms = -F.log_softmax(scores, 1).gather(1, indices)
        # The cap changes the value that is reported, and not the gradient.
        terms = terms.detach().clamp(max=_LARGEST_LOSS_TERM) + (terms - terms.detach())
        return [normalized(terms, counted, self._normalization)]

    def is_batch_separable(self, scores: Shape, labels: Shape) -> bool:
        fixed_divisor = self._normalization != "VALID" or self.ignored_label is None
        return fixed_divisor and self._normalization != "NONE" and self.class_axis % len(scores) > 0

    @property
    def _normalization(self) -> str:
        return normalization_of(self.node.definition.loss_param, "VALID")


@register("Accuracy", options="accuracy_param", bottoms=2, tops=range(1, 3))
class Accuracy(LabelledLayer):
    """A second top holds each class's recall."""

    @property
    def ignored_label(self) -> int | None:
        return self.options.ignore_label if self.options.HasField("ignore_label") else None

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        if self.options.top_k > self.classes(scores):
            raise self.error(f"top_k is {self.options.top_k}, but there are {self.classes(scores)} classes", "top_k")
        return [*super().top_shapes(scores, labels), (self.classes(scores),)][: len(self.node.tops)]

    def forward(self, scores: Tensor, labels: Tensor) -> list[Tensor]:
        scores, indices, counted = self.aligned(scores.detach(), labels)
        # A tie counts against the label, so a net that outputs a constant scores 0.
        at_least_as_high = (~(scores < scores.gather(1, indices))).sum(1, keepdim=True)
        hits = ((at_least_as_high <= self.options.top_k) & counted).float()
        tops = [normalized(hits, counted, "VALID")]
        if len(self.node.tops) == 2:
            per_class = scores.new_zeros(scores.shape[1])
            totals = per_class.index_add(0, indices.flatten(), counted.flatten().float())
            tops.append(per_class.index_add(0, indices.flatten(), hits.flatten()) / totals.clamp(min=1))
        return tops

    def is_batch_separable(self, scores: Shape, labels: Shape) -> bool:
        return self.ignored_label is None and len(self.node.tops) == 1 and self.class_axis % len(scores) > 0
