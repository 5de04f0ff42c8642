"""Runs the layers that have large blobs a few images at a time, for inference on a CPU.

A large blob leaves the cache, and the allocator asks the system for its pages anew on every pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from caffe_repro.graph.ir import Value
from caffe_repro.net.plan import Shapes
from caffe_repro.net.program import Program, Step
from caffe_repro.net.splitting import even_pieces

_MOST_VALUES = 2**22  # in a blob; glibc keeps freed blocks of up to twice this size


@dataclass(frozen=True)
class Piecewise:
    head: Program  # run once for each piece
    tail: Program
    pieces: Sequence[range]
    inputs: Sequence[Value]  # those that the head reads
    results: Sequence[Value]  # what it makes that is needed afterwards

    def run(self, inputs: dict[Value, Tensor], params: Sequence[Tensor]) -> dict[Value, Tensor]:
        parts = [
            self.head.run({value: inputs[value][piece.start : piece.stop] for value in self.inputs}, params)
            for piece in self.pieces
        ]
        joined = {value: torch.cat([part.pop(value) for part in parts]) for value in self.results}
        return self.tail.run(inputs | joined, params)


def in_pieces(whole: Program, shapes: Shapes, batch: int) -> Piecewise | None:
    """None if that would gain nothing."""

    def is_per_sample(step: Step) -> bool:
        return all(
            planned.layer.is_batch_separable(*(shapes[bottom] for bottom in planned.node.bottoms))
            and all(shapes[value][:1] == (batch,) for value in (*planned.node.bottoms, *planned.node.tops))
            for planned in step.layers
        )

    leading = list(takewhile(is_per_sample, whole.steps))
    sizes = [max(math.prod(shapes[value]) for value in (*step.bottoms, *step.tops)) for step in leading]
    if not (length := max((index + 1 for index, size in enumerate(sizes) if size > _MOST_VALUES), default=0)):
        return None
    head, tail = whole.steps[:length], whole.steps[length:]
    made, needed = {top for step in head for top in step.tops}, {b for step in tail for b in step.bottoms}
    inputs, results = {b for step in head for b in step.bottoms} - made, made & {*needed, *whole.keep}
    pieces = even_pieces(range(batch), max(1, batch * _MOST_VALUES // max(sizes)))
    return Piecewise(Program(head, results), Program(tail, whole.keep), pieces, list(inputs), list(results))
