"""SSD's DetectionOutput: from predictions at every prior box to a short list of detections."""

import logging
import math

from caffe_repro.graph.ir import Node
from caffe_repro.layers.base import Layer
from caffe_repro.layers.forks.standalone import Standalone
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, enum_name

log = logging.getLogger(__name__)


@register("DetectionOutput", options="detection_output_param", bottoms=3)
class DetectionOutput(Layer):
    """The top is 1 x 1 x K x 7. As in the fork, K is declared as 1, since only the data can tell it."""

    def __init__(self, node: Node):
        super().__init__(node)
        if self.options.save_output_param.output_directory or self.options.visualize:
            log.warning("%s: detections are only returned, not written to files or shown", node.origin.location)

    def top_shapes(self, offsets: Shape, scores: Shape, priors: Shape) -> list[Shape]:
        self._check_options()
        if len(priors) < 3 or priors[1] != 2 or priors[2] % 4 or math.prod(priors[3:]) != 1:
            raise self.error(f"bottom {self.describe_bottom(2, priors)} is not the top of a PriorBox layer")
        count, classes = priors[2] // 4, self.options.num_classes
        needs = ((offsets, 4 if self.options.share_location else 4 * classes), (scores, classes))
        for index, (bottom, per_prior) in enumerate(needs):
            if bottom[:2] != (*offsets[:1], count * per_prior) or math.prod(bottom[2:]) != 1:
                raise self.error(
                    f"bottom {self.describe_bottom(index, bottom)} must hold, for each image, "
                    f"{per_prior} values for each of {count} prior boxes"
                )
        return [(1, 1, 1, 7)]

    def _check_options(self) -> None:
        self.require_positive("num_classes")
        nms = self.options.nms_param
        if not (nms.nms_threshold >= 0 and 0 < nms.eta <= 1):
            raise self.error("nms_threshold must be at least 0, and eta above 0 and at most 1", "nms_param")

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor) -> list[Tensor]:
        options, nms = self.options, self.options.nms_param
        top = ssd_detections(
            offsets,
            scores,
            priors,
            code_type=enum_name(options, "code_type"),
            use_variances=not options.variance_encoded_in_target,
            background=options.background_label_id,
            min_score=options.confidence_threshold if options.HasField("confidence_threshold") else -math.inf,
            max_overlap=nms.nms_threshold,
            eta=nms.eta,
            top_k=nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None,
            keep_top_k=options.keep_top_k if options.keep_top_k >= 0 else None,
        )
        return [top]


@Standalone
def ssd_detections(
    offsets: Tensor,
    scores: Tensor,
    priors: Tensor,
    *,
    code_type: str,
    use_variances: bool,
    background: int,
    min_score: float,
    max_overlap: float,
    eta: float,
    top_k: int | None,
    keep_top_k: int | None,
) -> Tensor:
    """Rows of (image, class, score, x1, y1, x2, y2), by image, then class, then falling score."""
    corners, variances = priors[0].reshape(2, -1, 4)
    found = []
    for image in range(len(scores)):
        # From here on, classes are on axis 0 and prior boxes on axis 1.
        ranked, order = scores[image].reshape(len(corners), -1).t().sort(dim=1, descending=True, stable=True)
        ranked, order = ranked[:, :top_k], order[:, :top_k]
        shifts = offsets[image].reshape(len(corners), -1, 4).transpose(0, 1)
        boxes = _decode_boxes(shifts * variances if use_variances else shifts, corners, code_type)
        boxes = boxes.take_along_dim(order[..., None], dim=1)
        is_object = torch.arange(len(ranked), device=ranked.device)[:, None] != background
        kept = _suppress_overlaps(boxes, (ranked > min_score) & is_object, max_overlap, eta, keep_top_k)
        labels = kept.nonzero()[:, 0].to(ranked.dtype)
        rows = torch.column_stack([torch.full_like(labels, image), labels, ranked[kept], boxes[kept]])
        best = rows[:, 2].argsort(descending=True, stable=True)[:keep_top_k]
        found.append(rows[best.sort().values])
    if not any(len(rows) for rows in found):  # SSD then gives one placeholder for each image
        return scores.new_tensor([[image] + [-1] * 6 for image in range(len(scores))]).reshape(1, 1, -1, 7)
    return torch.cat(found).detach()[None, None]


def _decode_boxes(shifts: Tensor, priors: Tensor, code_type: str) -> Tensor:
    sizes = priors[:, 2:] - priors[:, :2]
    if code_type == "CORNER":
        return priors + shifts
    if code_type == "CORNER_SIZE":
        return priors + shifts * sizes.repeat(1, 2)
    centers = shifts[..., :2] * sizes + (priors[:, :2] + priors[:, 2:]) / 2
    halves = shifts[..., 2:].exp() * sizes / 2
    return torch.cat([centers - halves, centers + halves], dim=-1)


def _suppress_overlaps(boxes: Tensor, waiting: Tensor, max_overlap: float, eta: float, most: int | None) -> Tensor:
    """Greedy non-maximum suppression of all classes at once. Each class's boxes come best first."""
    classes = torch.arange(len(boxes), device=boxes.device)
    areas = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(dim=-1)
    kept, overlap = torch.zeros_like(waiting), torch.zeros_like(areas)
    for _ in range(waiting.shape[1] if most is None else most):
        if not waiting.any():
            break
        first = waiting.byte().argmax(dim=1)
        kept[classes, first] |= waiting[classes, first]
        best = boxes[classes, first, None]
        sides = torch.minimum(boxes[..., 2:], best[..., 2:]) - torch.maximum(boxes[..., :2], best[..., :2])
        common = sides.clamp(min=0).prod(dim=-1)
        overlap = torch.fmax(overlap, common / (areas + areas[classes, first, None] - common))
        if max_overlap > 0.5:
            max_overlap *= eta
        waiting = waiting & ~kept & (overlap <= max_overlap)
    return kept
