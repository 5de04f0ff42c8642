"""Compares a net with a dump, and tells each layer's own error from what it inherited.

End to end, rounding grows from layer to layer, and one flipped ReLU sign moves every gradient below it.
So a layer is judged only on what it makes of the other side's own bottoms and top diffs.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError, counted, some_of
from caffe_repro.graph.ir import Value
from caffe_repro.layers.loss import Accuracy
from caffe_repro.layers.sources import Source
from caffe_repro.net.closeness import jittered, magnitude, relative_error
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.progress import Tracker, untracked
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Shape, format_shape
from caffe_repro.verify.dump import Dump, Kind

log = logging.getLogger(__name__)

TOLERANCE = 1e-4

Aspect = Literal["end to end", "forward", "gradient"]
Verdict = Literal["agrees", "differs", "input", "random", "not compared"]

_JITTER_DRAWS = 3
_NOISE_MARGIN = 8  # from the root mean square of rounding noise to the largest single value of it
_DRIFT_PER_TERM = 2**-26  # of a float32 sum that is added up term by term, as Caffe's losses are
_MOST_DRIFT = 0.01


@dataclass(frozen=True)
class Measure:
    """One array. Errors are relative to the other side's largest value in it."""

    kind: Kind
    name: str  # of the blob
    shape: Shape
    own_error: float
    allowed: float  # the tolerance, plus what rounding alone was seen to do
    end_to_end_error: float | None = None  # tops only

    @property
    def agrees(self) -> bool:
        return self.own_error <= self.allowed


@dataclass(frozen=True)
class LayerResult:
    name: str
    type: str
    inputs_from: tuple[int, ...]  # the layers that make its bottoms, by position
    verdict: Verdict
    measures: list[Measure] = field(default_factory=list)
    problem: str | None = None

    def worst(self, what: Aspect) -> float | None:
        measures = [m for m in self.measures if (m.kind == "top") != (what == "gradient")]
        return max(
            ((m.end_to_end_error or 0.0) if what == "end to end" else m.own_error for m in measures), default=None
        )


@dataclass(frozen=True)
class Comparison:
    net: str
    against: str
    tolerance: float
    layers: list[LayerResult]

    @property
    def first_divergence(self) -> LayerResult | None:
        return next((layer for layer in self.layers if layer.verdict == "differs"), None)

    def worst(self, what: Aspect) -> float | None:
        return max((error for layer in self.layers if (error := layer.worst(what)) is not None), default=None)


def compare(
    plan: Plan,
    dump: Dump,
    params: Sequence[Floats] | None = None,
    tolerance: float = TOLERANCE,
    device: torch.device | None = None,
    track: Tracker = untracked,
) -> Comparison:
    """`params` has one array for each of `plan.params`. Without it the dump's own weights are used."""
    _check_same_layers(plan, dump)
    run = _Run(plan, dump, params, tolerance, device)
    results = [run.layer(number) for number in track(range(len(plan.layers)), len(plan.layers), "Comparing layers")]
    return Comparison(str(plan.graph.origin.path), dump.maker, tolerance, results)


def _check_same_layers(plan: Plan, dump: Dump) -> None:
    for ours, theirs in zip_longest(plan.graph.nodes, dump.layers):
        if ours is None or theirs is None or (ours.bottoms and ours.name != theirs.name):
            raise CaffeReproError(
                f"the dump is of another net: it has {f'layer {theirs.name!r}' if theirs else 'no more layers'} "
                f"where {plan.graph.origin.path} has {f'layer {ours.name!r}' if ours else 'no more'}",
                dump.path,
            )


class _ShapeError(Exception):
    """The two sides disagree on a shape, so there are no numbers to compare."""


class _Run:
    def __init__(
        self, plan: Plan, dump: Dump, params: Sequence[Floats] | None, tolerance: float, device: torch.device | None
    ):
        self.plan, self.dump, self.params, self.tolerance, self.device = plan, dump, params, tolerance, device
        self.made_by = {top: number for number, node in enumerate(plan.graph.nodes) for top in node.tops}
        self.ours: dict[Value, Tensor] = {}  # end to end
        self.theirs: dict[Value, Tensor] = {}
        self.shapes_agree = True

    def layer(self, number: int) -> LayerResult:
        planned = self.plan.layers[number]
        node = planned.node
        heading = node.name, node.type, tuple(self.made_by[bottom] for bottom in node.bottoms)
        tops = self._dumped(number, "top")
        if not (self.shapes_agree and node.tops):
            return LayerResult(*heading, "not compared")
        try:
            if len(tops) != len(node.tops):
                raise _ShapeError(f"it has {counted(len(node.tops), 'top')} here, but {len(tops)} there")
            self.theirs.update(zip(node.tops, tops, strict=True))
            if isinstance(planned.layer, Source) or planned.layer.is_random:
                self.ours.update(zip(node.tops, tops, strict=True))
                return LayerResult(*heading, "input" if isinstance(planned.layer, Source) else "random")
            bottoms = [self.theirs[bottom] for bottom in node.bottoms]
            if _has_nan(tops) and not _has_nan(bottoms):
                log.warning('layer "%s" gives NaN in %s, so what reads it proves little', node.name, self.dump.maker)
            measures = self._measure(number, planned, bottoms, tops)
        except _ShapeError as error:
            self.shapes_agree = False
            return LayerResult(*heading, "differs", problem=str(error))
        finally:
            for bottom in set(node.bottoms):
                if self.plan.graph.readers[bottom][-1] is node:
                    del self.ours[bottom], self.theirs[bottom]
        if isinstance(planned.layer, Accuracy) and planned.layer.depends_on_version(*bottoms):
            return LayerResult(*heading, "not compared")
        if wrong := [_describe(measure) for measure in measures if not measure.agrees]:
            return LayerResult(*heading, "differs", measures, some_of(wrong, most=2))
        return LayerResult(*heading, "agrees", measures)

    def _measure(
        self, number: int, planned: PlannedLayer, their_bottoms: list[Tensor], their_tops: list[Tensor]
    ) -> list[Measure]:
        node, blobs = planned.node, self._blobs(number, planned)
        with torch.no_grad():
            our_tops = _forward(planned, [self.ours[bottom] for bottom in node.bottoms], blobs)
        self.ours.update(zip(node.tops, our_tops, strict=True))

        given = their_bottoms, blobs, self._dumped(number, "top_diff")
        own = _outcome(planned, *given, their_tops)
        reruns: list[dict[tuple[Kind, int], Tensor]] = []
        measures = []
        for (kind, slot), ours in own.items():
            theirs = their_tops[slot] if kind == "top" else self._tensor(self.dump.get(number, kind, slot))
            if theirs is None:
                continue
            if kind != "top":
                # Caffe divides by zero in some gradients that are well defined.
                theirs = torch.where(theirs.isnan(), ours, theirs.reshape(ours.shape))
            error, allowed = relative_error(ours, theirs), self.tolerance
            if error > allowed:
                reruns = reruns or _jittered_outcomes(planned, given, their_tops)
                allowed += _rounding(ours, [rerun[kind, slot] for rerun in reruns]) / magnitude(theirs)
                if kind == "top" and node.bottoms:
                    terms = min(bottom.numel() for bottom in their_bottoms) / ours.numel()
                    allowed += min(_DRIFT_PER_TERM * terms, _MOST_DRIFT)
            named = node.tops if kind == "top" else node.bottoms if kind == "bottom_diff" else planned.specs
            end_to_end = None
            if kind == "top":
                end_to_end = relative_error(our_tops[slot], theirs) if our_tops[slot].shape == theirs.shape else np.inf
            measures.append(Measure(kind, named[slot].name, tuple(ours.shape), error, allowed, end_to_end))
        return measures

    def _blobs(self, number: int, planned: PlannedLayer) -> list[Tensor]:
        if self.params is not None:
            places = zip(planned.params, planned.specs, strict=True)
            return [torch.from_numpy(self.params[i]).to(self.device).reshape(spec.shape) for i, spec in places]
        blobs = self._dumped(number, "blob")
        shapes = [spec.shape for spec in planned.specs], [tuple(blob.shape) for blob in blobs]
        if shapes[0] != shapes[1]:
            here, there = (some_of(map(format_shape, side)) for side in shapes)
            raise _ShapeError(f"its blobs are {here} here, but {there} there")
        return blobs

    def _dumped(self, number: int, kind: Kind) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in self.dump.all(number, kind)]

    def _tensor(self, array: Floats | None) -> Tensor | None:
        return None if array is None else torch.from_numpy(array).to(self.device)


def _has_nan(tensors: list[Tensor]) -> bool:
    return any(tensor.isnan().any() for tensor in tensors)


def _forward(planned: PlannedLayer, bottoms: list[Tensor], blobs: list[Tensor]) -> list[Tensor]:
    """As on a new net's first pass."""
    planned.layer.reset()
    pairs = zip(planned.specs, blobs, strict=True)
    return planned.layer.forward(*bottoms, **{s.name: blob.clone() if s.is_statistic else blob for s, blob in pairs})


def _outcome(
    planned: PlannedLayer, bottoms: list[Tensor], blobs: list[Tensor], top_diffs: list[Tensor], like: list[Tensor]
) -> dict[tuple[Kind, int], Tensor]:
    """The layer's tops and, given top diffs, its gradients."""
    leaves: dict[tuple[Kind, int], Tensor] = {}
    bottoms, blobs = ([tensor.detach() for tensor in tensors] for tensors in (bottoms, blobs))
    if top_diffs:
        leaves |= {("bottom_diff", slot): bottom.requires_grad_() for slot, bottom in enumerate(bottoms)}
        learnable = (slot for slot, spec in enumerate(planned.specs) if not spec.is_statistic)
        leaves |= {("blob_diff", slot): blobs[slot].requires_grad_() for slot in learnable}
    with torch.enable_grad():
        tops = _forward(planned, bottoms, blobs)
    for value, ours, theirs in zip(planned.node.tops, tops, like, strict=True):
        if ours.shape != theirs.shape:
            here, there = format_shape(ours.shape), format_shape(theirs.shape)
            raise _ShapeError(f'top "{value.name}" is {here} here, but {there} there')
    if seeds := [(top, diff) for top, diff in zip(tops, top_diffs, strict=False) if top.requires_grad]:
        torch.autograd.backward([top for top, _ in seeds], [diff for _, diff in seeds])
    outcome: dict[tuple[Kind, int], Tensor] = {("top", slot): top.detach() for slot, top in enumerate(tops)}
    return outcome | {key: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for key, leaf in leaves.items()}


def _jittered_outcomes(
    planned: PlannedLayer, given: tuple[list[Tensor], list[Tensor], list[Tensor]], like: list[Tensor]
) -> list[dict[tuple[Kind, int], Tensor]]:
    generator = torch.Generator().manual_seed(0)
    outcomes = []
    for _ in range(_JITTER_DRAWS):
        bottoms, blobs, top_diffs = ([jittered(tensor, generator) for tensor in tensors] for tensors in given)
        outcomes.append(_outcome(planned, bottoms, blobs, top_diffs, like))
    return outcomes


def _rounding(result: Tensor, reruns: list[Tensor]) -> float:
    """What float32 cannot resolve in a result, as when large terms cancel: a bias's gradient under BatchNorm.

    The root mean square keeps one flipped maximum from excusing a whole array.
    """
    changes = torch.stack(reruns).double().sub_(result).nan_to_num_(0, 0, 0)
    return _NOISE_MARGIN * float(changes.square_().mean().sqrt())


def _describe(measure: Measure) -> str:
    what = {"top": 'top "{}"', "bottom_diff": 'the gradient of bottom "{}"', "blob_diff": "the gradient of its {}"}
    return f"{what[measure.kind].format(measure.name)} is off by {measure.own_error:.1e}"
