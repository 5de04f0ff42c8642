"""Losses and accuracy over class labels."""

import math
from functools import cached_property

from caffe_repro import errors
from caffe_repro.layers.base import Layer, with_gradient_of
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Message, Shape, enum_name

# Caffe takes logarithms of no less than these. That caps the loss that is reported, and not its gradient.
_FLT_MIN = 1.17549435e-38
_LOG_THRESHOLD = 1e-20


def ignored_label_of(holder: Message) -> int | None:
    return holder.ignore_label if holder.HasField("ignore_label") else None


def normalization_of(loss_param: Message, default: str) -> str:
    if loss_param.HasField("normalization"):
        return enum_name(loss_param, "normalization")
    if loss_param.HasField("normalize"):
        return "VALID" if loss_param.normalize else "BATCH_SIZE"
    return default


def normalized(terms: Tensor, counted: Tensor | None, normalization: str) -> Tensor:
    """The sum of the terms that count, over Caffe's divisor. Axis 0 is the batch."""
    total = (terms if counted is None else torch.where(counted, terms, 0)).sum()
    if normalization == "VALID" and counted is not None:
        return total / counted.sum().clamp(min=1)
    return total / max(1, {"BATCH_SIZE": terms.shape[0], "NONE": 1}.get(normalization, terms.numel()))


def is_plain_mean(normalization: str, ignored_label: int | None) -> bool:
    """Whether the divisor is in proportion to the batch's size, whatever the labels."""
    return normalization != "NONE" and (normalization != "VALID" or ignored_label is None)


def counted_among(labels: Tensor, ignored_label: int | None) -> Tensor | None:
    """None if all count, which saves a small net several operations."""
    return None if ignored_label is None else labels.long() != ignored_label


class LabelledLayer(Layer):
    """Compares class scores in its first bottom with labels in its second."""

    @property
    def class_axis(self) -> int:
        return self.options.axis

    @property
    def ignored_label(self) -> int | None:
        return ignored_label_of(self.node.definition.loss_param)

    def classes(self, scores: Shape) -> int:
        return scores[self.resolve_axis(self.class_axis, scores)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        scores, labels = bottoms[:2]
        if math.prod(labels) * self.classes(scores) != math.prod(scores):
            raise self.error(
                f"scores {self.describe_bottom(0, scores)} need one label per position, "
                f"but the labels are {self.describe_bottom(1, labels)}"
            )
        return [()]

    def aligned(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scores as (outer, classes, inner); indices, and which of them count, as (outer, 1, inner)."""
        axis = self.class_axis % scores.ndim
        scores = scores.reshape(-1, scores.shape[axis], math.prod(scores.shape[axis + 1 :]))
        indices = labels.reshape(-1, 1, scores.shape[2]).long()
        counted = counted_among(indices, self.ignored_label)
        return scores, indices if counted is None else indices * counted, counted

    def at_labels(self, scores: Tensor, indices: Tensor) -> Tensor:
        with self.explaining_range(indices, scores.shape[1], "label", "classes"):
            return scores.gather(1, indices)


class _SoftmaxLoss(LabelledLayer):
    default_loss_weight = 1.0

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        per_sample = len(bottoms) == 2 and self.class_axis % len(bottoms[0]) > 0
        return per_sample and is_plain_mean(self.normalization, self.ignored_label)

    @cached_property
    def normalization(self) -> str:
        return normalization_of(self.node.definition.loss_param, "VALID")


@register("SoftmaxWithLoss", options="softmax_param", bottoms=2)
class SoftmaxWithLoss(_SoftmaxLoss):
    def forward(self, scores: Tensor, labels: Tensor) -> list[Tensor]:
        scores, indices, counted = self.aligned(scores, labels)
        terms = -self.at_labels(F.log_softmax(scores, 1), indices)
        terms = with_gradient_of(terms.clamp(max=-math.log(_FLT_MIN)), terms)
        return [normalized(terms, counted, self.normalization)]


@register("InfogainLoss", options="infogain_loss_param", bottoms=range(2, 4))
class InfogainLoss(_SoftmaxLoss):
    """Takes logits, and weighs each class's log probability by the label's row of a matrix."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = self.classes(bottoms[0])
        if len(bottoms) == 3 and math.prod(bottoms[2]) != classes**2:
            raise self.error(f"the matrix, {self.describe_bottom(2, bottoms[2])}, must be {classes}x{classes}")
        if len(bottoms) == 2 and not self.options.source:
            raise self.error("it has no matrix", "source", hint="give a third bottom, or a source file")
        return super().top_shapes(*bottoms)

    def forward(self, scores: Tensor, labels: Tensor, matrix: Tensor | None = None) -> list[Tensor]:
        scores, indices, counted = self.aligned(scores, labels)
        classes = scores.shape[1]
        if matrix is None:
            matrix = self._stored_matrix = self._stored_matrix.to(scores)  # stays on the device from now on
            if matrix.numel() != classes**2:
                raise self.error(f"its file holds {matrix.numel()} values, not {classes}x{classes}", "source")
        with self.explaining_range(indices, classes, "label", "classes"):
            gains = F.embedding(indices[:, 0], matrix.detach().reshape(classes, classes)).transpose(1, 2)
        logs = F.log_softmax(scores, 1)
        logs = with_gradient_of(logs.clamp(min=math.log(_LOG_THRESHOLD)), logs)
        return [normalized(-(gains * logs).sum(1, keepdim=True), counted, self.normalization)]

    @cached_property
    def _stored_matrix(self) -> Tensor:
        from caffe_repro.proto.blobs import read_blob_file

        origin = self.node.origin.at("infogain_loss_param").at("source")
        return torch.from_numpy(read_blob_file(origin.find(self.options.source, "matrix file")))


class _PerSampleLoss(LabelledLayer):
    """All of a sample's values are its class scores. These older losses do not read loss_param."""

    default_loss_weight = 1.0
    class_axis = 1
    ignored_label = None

    def classes(self, scores: Shape) -> int:
        return math.prod(scores[1:])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.require_axes(bottoms[0], 1)
        return super().top_shapes(*bottoms)

    def rows(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return scores.reshape(scores.shape[0], -1), labels.reshape(-1, 1).long()

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return True


@register("MultinomialLogisticLoss", bottoms=2)
class MultinomialLogisticLoss(_PerSampleLoss):
    """Takes probabilities."""

    def forward(self, probabilities: Tensor, labels: Tensor) -> list[Tensor]:
        chosen = self.at_labels(*self.rows(probabilities, labels))
        return [-torch.log(with_gradient_of(chosen.clamp(min=_LOG_THRESHOLD), chosen)).mean()]


@register("HingeLoss", options="hinge_loss_param", bottoms=2)
class HingeLoss(_PerSampleLoss):
    """One class against all the others."""

    def forward(self, scores: Tensor, labels: Tensor) -> list[Tensor]:
        scores, indices = self.rows(scores, labels)
        margins = F.relu(1 + scores.scatter(1, indices, -self.at_labels(scores, indices)))
        return [(margins.square() if enum_name(self.options, "norm") == "L2" else margins).sum() / scores.shape[0]]


@register("Accuracy", options="accuracy_param", bottoms=2, tops=range(1, 3))
class Accuracy(LabelledLayer):
    """A second top holds each class's recall."""

    @property
    def ignored_label(self) -> int | None:
        return ignored_label_of(self.options)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = self.classes(bottoms[0])
        if self.options.top_k > classes:
            problem = f"top_k is {self.options.top_k}, but it has only {errors.counted(classes, 'class')}"
            raise self.error(problem, "top_k")
        return [*super().top_shapes(*bottoms), (classes,)][: len(self.node.tops)]

    def forward(self, scores: Tensor, labels: Tensor) -> list[Tensor]:
        scores, indices, counted = self.aligned(scores.detach(), labels)
        # A tie counts against the label, so a net that outputs a constant scores 0.
        at_least_as_high = (~(scores < self.at_labels(scores, indices))).sum(1, keepdim=True)
        hits = (at_least_as_high <= self.options.top_k).to(scores.dtype)
        tops = [normalized(hits, counted, "VALID")]
        if len(self.node.tops) == 2:
            weights = torch.ones_like(hits) if counted is None else counted.to(hits.dtype)
            per_class = scores.new_zeros(scores.shape[1])
            totals = per_class.index_add(0, indices.flatten(), weights.flatten())
            tops.append(per_class.index_add(0, indices.flatten(), (hits * weights).flatten()) / totals.clamp(min=1))
        return tops

    def depends_on_version(self, scores: Tensor, labels: Tensor) -> bool:
        """Whether Caffe 1.0.0 and master may disagree: a tie with a label decides a hit, or no label counts."""
        scores, indices, counted = self.aligned(scores, labels)
        own, top_k = self.at_labels(scores, indices), self.options.top_k
        is_open = ((scores > own).sum(1, keepdim=True) < top_k) & ((scores >= own).sum(1, keepdim=True) > top_k)
        return bool(is_open.any() if counted is None else (is_open & counted).any() or not counted.any())

    def is_batch_separable(self, scores: Shape, labels: Shape) -> bool:
        return self.ignored_label is None and len(self.node.tops) == 1 and self.class_axis % len(scores) > 0
