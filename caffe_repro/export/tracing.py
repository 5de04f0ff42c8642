"""From the reference net to one list of calls that holds for every allowed input shape.

Each layer is recorded at several shapes. The recordings must agree, except in numbers
that can be read off a tensor's shape. Calls that need no input are done here, once.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError
from caffe_repro.export.free_axes import FreeAxes, fixed_axes, has_free_axis, with_free_batch, with_free_size
from caffe_repro.export.ir import (
    Call,
    Constant,
    DeviceOf,
    Operand,
    Size,
    Trace,
    Variable,
    leaves,
    map_leaves,
    variables_in,
)
from caffe_repro.export.recording import RecordedCall, Recording, Slot, record
from caffe_repro.export.support import refusal
from caffe_repro.graph.ir import Node, Value
from caffe_repro.layers.sources import Source
from caffe_repro.net.module import Net
from caffe_repro.net.params import Param
from caffe_repro.net.plan import Plan, PlannedLayer

log = logging.getLogger(__name__)

_POINTS_FOR_A_LINE = 3  # any two lie on one


class ShapeDependenceError(CaffeReproError):
    """A layer's calls vary with its bottoms' shapes in a way that one list of calls cannot follow."""


def trace_net(net: Net, inputs: list[str], free_size: bool) -> tuple[Trace, FreeAxes]:
    """With a free batch wherever the net allows one and, if asked and possible, a free image size."""
    axes, trace = fixed_axes(net.plan, inputs), None
    for name in inputs:
        if not has_free_axis(axes.patterns[name]) and (found := _first_traceable(net, axes, name)):
            trace, axes = found
    if free_size and (resizable := with_free_size(net.plan, axes)):
        with suppress(ShapeDependenceError):
            return _Tracer(net, resizable).run(), resizable
    return trace or _Tracer(net, axes).run(), axes


def _first_traceable(net: Net, axes: FreeAxes, name: str) -> tuple[Trace, FreeAxes] | None:
    errors = []
    for candidate in with_free_batch(net.plan, axes, name):
        try:
            return _Tracer(net, candidate).run(), candidate
        except ShapeDependenceError as error:  # as for a recurrent layer, when the axis turns out to be time
            errors.append(error)
    if errors:
        log.warning("%s: %s", errors[0].where, errors[0].problem)
    return None


class _Tracer:
    def __init__(self, net: Net, axes: FreeAxes):
        self.plan: Plan = net.plan
        self.axes = axes
        self.blobs = [
            Constant(tensor.detach(), _blob_name(param), True, not param.spec.is_statistic)
            for param, tensor in zip(net.plan.params, net.param_list, strict=True)
        ]
        self.inputs = {name: Variable() for name in axes.patterns}
        self.values: dict[Value, Operand] = {self.plan.inputs[name]: blob for name, blob in self.inputs.items()}
        self.calls: list[Call] = []
        self.stateful: list[Node] = []
        self._folded: dict[tuple[Any, ...], list[Constant]] = {}

    def run(self) -> Trace:
        for planned in self.plan.layers:
            if not isinstance(planned.layer, Source):
                self._add_layer(planned)
        trace = Trace(self.inputs, self.axes.patterns, tuple(self.calls), self.values, {}, tuple(self.stateful))
        return trace.computing({top.name: self.values[top] for top in self.plan.graph.outputs})

    def _add_layer(self, planned: PlannedLayer) -> None:
        node = planned.node
        if planned.layer.is_random:
            raise refusal(node, "its tops are drawn by chance, so an export could not be checked")
        shapes = dict.fromkeys(tuple(probe[bottom] for bottom in node.bottoms) for probe in self.axes.probes)
        recordings: list[Recording] = []
        for bottoms in shapes:
            recordings.append(record(planned, bottoms))
            if _outline(recordings[-1]) != _outline(recordings[0]):
                raise _depends_on_shape(node)
        first = recordings[0]
        blobs = [self._blob(index, spec.shape) for index, spec in zip(planned.params, planned.specs, strict=True)]
        operands: dict[Slot, Operand] = {
            Slot(index): operand for index, operand in enumerate([*(self.values[b] for b in node.bottoms), *blobs])
        }

        def operand(slot: Slot) -> Operand:
            if slot not in operands:  # made outside torch's calls, as from a NumPy array
                if not all(_same(other.tensors[slot.index], first.tensors[slot.index]) for other in recordings):
                    raise _depends_on_shape(node)
                operands[slot] = Constant(first.tensors[slot.index], node.name)
            return operands[slot]

        for versions in zip(*(recording.calls for recording in recordings), strict=True):
            merged = []
            for column in zip(*(leaves(version.arguments) for version in versions), strict=True):
                if len(set(map(repr, column))) == 1:
                    merged.append(operand(column[0]) if isinstance(column[0], Slot) else column[0])
                elif size := _size_that_explains(column, recordings, operands, versions[0]):
                    merged.append(size)
                else:
                    raise _depends_on_shape(node)
            operands.update(zip(versions[0].results, self._add_call(node, versions[0], merged), strict=True))
        self.values.update(zip(node.tops, map(operand, first.tops), strict=True))
        if first.keeps_state:
            self.stateful.append(node)

    def _blob(self, index: int, shape: tuple[int, ...]) -> Constant:
        blob = self.blobs[index]
        if blob.tensor.shape == shape:
            return blob
        return Constant(blob.tensor.reshape(shape), blob.name, True, blob.learns)  # PERMISSIVE sharing

    def _add_call(self, node: Node, call: RecordedCall, merged: list[Any]) -> Sequence[Operand]:
        variable = next(variables_in(merged), None)
        device = DeviceOf(variable) if variable else torch.device("cpu")
        placed = (device if isinstance(leaf, torch.device) else leaf for leaf in merged)
        args, kwargs = map_leaves(lambda _: next(placed), call.arguments)
        if not variable:
            key = (call.function, repr(map_leaves(type, (args, kwargs))), *leaves((args, kwargs)))
            if key not in self._folded:  # layers that share a blob then share what they make of it
                self._folded[key] = _fold(node, call.function, args, kwargs)
            return self._folded[key]
        results = tuple(Variable() for _ in call.results)
        self.calls.append(Call(node, call.function, args, kwargs, results, call.returns_sequence, call.first_rank))
        return results


def _blob_name(param: Param) -> str:
    layer, blob = param.owner.name, param.spec.name
    return layer if layer.endswith(blob) else f"{layer}_{blob}"


def _depends_on_shape(node: Node) -> ShapeDependenceError:
    return ShapeDependenceError(
        "its steps change with its bottoms' shapes, in a way that cannot be traced", node.origin.location
    )


def _same(tensor: Tensor, other: Tensor) -> bool:
    return not tensor.is_meta and torch.equal(tensor, other)


def _outline(recording: Recording) -> tuple[Any, ...]:
    """Everything but the arguments' values."""
    calls = [(call.function, map_leaves(type, call.arguments), call.results) for call in recording.calls]
    return calls, recording.tops


def _size_that_explains(
    numbers: Sequence[Any], recordings: list[Recording], operands: dict[Slot, Operand], call: RecordedCall
) -> Size | None:
    """The plainest formula that gives each recording's number, preferring the call's own tensors."""
    if not all(isinstance(number, int | float) and number % 1 == 0 for number in numbers):
        return None
    own = [leaf for leaf in leaves(call.arguments) if isinstance(leaf, Slot)]
    sizes = [
        size
        for slot in dict.fromkeys([*own, *operands])
        if isinstance(variable := operands.get(slot), Variable)
        for size in _fits(variable, [recording.tensors[slot.index].shape for recording in recordings], numbers)
    ]
    return min(sizes, key=lambda size: (size.offset != 0, size.scale != 1, len(size.axes)), default=None)


def _fits(variable: Variable, shapes: Sequence[torch.Size], numbers: Sequence[float]) -> Iterator[Size]:
    for start, stop in itertools.combinations(range(len(shapes[0]) + 1), 2):
        points = sorted({(math.prod(shape[start:stop]), int(n)) for shape, n in zip(shapes, numbers, strict=True)})
        (low, at_low), (high, at_high) = points[0], points[-1]
        if len(points) >= _POINTS_FOR_A_LINE and low != high:
            scale = (at_high - at_low) // (high - low)
            offset = at_low - scale * low
            if all(scale * count + offset == number for count, number in points):
                yield Size(variable, tuple(range(start, stop)), scale, offset)


def _fold(node: Node, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Constant]:
    sources = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Constant)]
    # Copies, since the call may work in place.
    args, kwargs = map_leaves(lambda leaf: leaf.tensor.clone() if isinstance(leaf, Constant) else leaf, (args, kwargs))
    result = function(*args, **kwargs)
    blob = next((source for source in sources if source.is_blob), None)
    return [
        Constant(tensor, blob.name if blob else node.name, bool(blob), any(source.learns for source in sources))
        for tensor in leaves(args[0] if function is Tensor.__setitem__ else result)
        if isinstance(tensor, Tensor)
    ]
