"""The torch calls that one layer's forward pass makes for bottoms of given shapes.

It runs on meta tensors, which have shapes and no values. That costs nothing at any size,
and a layer whose steps depend on its data fails, where an ordinary trace would be silently wrong.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from caffe_repro.errors import CaffeReproError
from caffe_repro.export.ir import leaves, map_leaves
from caffe_repro.export.support import refusal
from caffe_repro.layers.forks.standalone import Standalone
from caffe_repro.net.plan import PlannedLayer
from caffe_repro.proto.schema import Shape


@dataclass(frozen=True)
class Slot:
    """A tensor by its number: the bottoms, then the blobs, then the others as they appear."""

    index: int


@dataclass(frozen=True)
class RecordedCall:
    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: tuple[Slot, ...]
    returns_sequence: bool
    first_rank: int


@dataclass
class Recording:
    tensors: list[Tensor] = field(default_factory=list)  # by slot
    calls: list[RecordedCall] = field(default_factory=list)
    tops: list[Slot] = field(default_factory=list)
    keeps_state: bool = False


class _Recorder(TorchFunctionMode):
    def __init__(self, given: Sequence[Tensor], top_shapes: Sequence[Shape]):
        super().__init__()
        self.recording = Recording()
        self._top_shapes = top_shapes
        self._slots: dict[int, Slot] = {}
        for tensor in given:
            self._add(tensor)

    def _add(self, tensor: Tensor) -> Slot:
        # The list keeps every tensor alive, so no id is used twice.
        self._slots[id(tensor)] = Slot(len(self.recording.tensors))
        self.recording.tensors.append(tensor)
        return self._slots[id(tensor)]

    def slot(self, leaf: Any) -> Any:
        return (self._slots.get(id(leaf)) or self._add(leaf)) if isinstance(leaf, Tensor) else leaf

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = map_leaves(self.slot, (args, kwargs))
        result = _meta(self._top_shapes[0]) if isinstance(function, Standalone) else function(*args, **kwargs)
        made = args[0] if function is Tensor.__setitem__ else result
        if tensors := [leaf for leaf in leaves(made) if isinstance(leaf, Tensor)]:
            rank = next((leaf.ndim for leaf in leaves(args) if isinstance(leaf, Tensor)), 0)
            slots = tuple(map(self._add, tensors))
            self.recording.calls.append(RecordedCall(function, arguments, slots, not isinstance(made, Tensor), rank))
        return result


def record(planned: PlannedLayer, bottom_shapes: Sequence[Shape]) -> Recording:
    layer = copy.copy(planned.layer)  # whatever it remembers must not reach the reference net
    layer.reset()
    bottoms = [_meta(shape) for shape in bottom_shapes]
    blobs = {spec.name: _meta(spec.shape) for spec in planned.specs}
    recorder = _Recorder([*bottoms, *blobs.values()], layer.top_shapes(*bottom_shapes))
    try:
        with recorder:
            tops = layer.forward(*bottoms, **blobs)
    except CaffeReproError:
        raise
    except Exception as error:  # torch has no one type for "a meta tensor has no values"
        detail = str(error).partition("\n")[0]
        raise refusal(planned.node, f"its forward pass cannot be traced without data ({detail})") from error
    recorder.recording.tops = [recorder.slot(top) for top in tops]
    recorder.recording.keeps_state = any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves(vars(layer)))
    return recorder.recording


def _meta(shape: Shape) -> Tensor:
    return torch.empty(shape, device="meta")
