"""Recurrent layers. Time is axis 0 and the batch axis 1."""

import math
from collections.abc import Callable
from typing import ClassVar

from caffe_repro.layers.base import BlobSpec, Layer
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape

State = tuple[Tensor, ...]  # the hidden values first


def lstm_step(cell: Tensor, gates: Tensor, continues: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden and cell values. The order of the gates is not torch's."""
    let_in, keep, let_out, candidate = gates.chunk(4, -1)
    cell = continues * torch.sigmoid(keep) * cell + torch.sigmoid(let_in) * torch.tanh(candidate)
    return torch.sigmoid(let_out) * torch.tanh(cell), cell


class Recurrent(Layer):
    """Bottoms: the sequence, flags that are 0 where one starts, any static input, and any exposed state.

    Unless it is exposed, the last state is the next pass's first. No gradient crosses between passes.
    """

    breaks_in_place = True
    gate_count: ClassVar[int]
    state_count: ClassVar[int]

    _carried: State = ()

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        width, exposed = self.require_positive("num_output"), self._exposed_count
        if len(bottoms) - exposed not in (2, 3) or len(self.node.tops) != 1 + exposed:
            raise self.error(
                f"with expose_hidden {'on' if exposed else 'off'} it takes {2 + exposed} bottoms "
                f"({3 + exposed} with a static input) and {1 + exposed} tops",
                "expose_hidden",
            )
        self.require_axes(bottoms[0], 2)
        steps, streams = bottoms[0][:2]
        self.require_shape(1, bottoms[1], (steps, streams))
        if self._has_static_input and bottoms[2][:1] != (streams,):
            raise self.error(f"the static input, {self.describe_bottom(2, bottoms[2])}, must have {streams} rows")
        for index in range(len(bottoms) - exposed, len(bottoms)):
            self.require_shape(index, bottoms[index], (1, streams, width))
        return [(steps, streams, width), *[(1, streams, width)] * exposed]

    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        width, filler = self.options.num_output, self.options.weight_filler
        rows = self.gate_count * width
        static = (
            [BlobSpec("static_weight", (rows, math.prod(bottoms[2][1:])), filler)] if self._has_static_input else []
        )
        return [
            BlobSpec("input_weight", (rows, math.prod(bottoms[0][2:])), filler),
            BlobSpec("bias", (rows,), self.options.bias_filler),
            *static,
            BlobSpec("hidden_weight", (rows, width), filler),
        ]

    def forward(self, *bottoms: Tensor, **blobs: Tensor) -> list[Tensor]:
        return self.unrolled(F.linear, *bottoms, **blobs)

    def unrolled(
        self, affine: Callable[..., Tensor], sequence: Tensor, continues: Tensor, *rest: Tensor, **blobs: Tensor
    ) -> list[Tensor]:
        """`affine` does what F.linear does."""
        driven = affine(sequence.reshape(*sequence.shape[:2], -1), blobs["input_weight"], blobs["bias"])
        if self._has_static_input:
            driven = driven + affine(rest[0].reshape(rest[0].shape[0], -1), blobs["static_weight"])
        state, hidden = self._first_state(driven, rest), []
        for drive, flags in zip(driven.unbind(0), continues.detach().unsqueeze(2).unbind(0), strict=True):
            state = self.step(state, drive + affine(flags * state[0], blobs["hidden_weight"]), flags)
            hidden.append(state[0])
        top, last = self.output(torch.stack(hidden), blobs), tuple(part.detach() for part in state)
        if self.options.expose_hidden:
            return [top, *(part.unsqueeze(0) for part in last)]
        self._carried = last
        return [top]

    def step(self, state: State, gates: Tensor, continues: Tensor) -> State:
        raise NotImplementedError

    def output(self, hidden: Tensor, blobs: dict[str, Tensor]) -> Tensor:
        return hidden

    def reset(self) -> None:
        self._carried = ()

    def multiply_accumulates(self, *bottoms: Shape) -> int:
        steps, streams = bottoms[0][:2]
        matrices = (spec for spec in self.blob_specs(*bottoms) if len(spec.shape) == 2)
        return streams * sum(math.prod(m.shape) * (1 if m.name == "static_weight" else steps) for m in matrices)

    def _first_state(self, driven: Tensor, rest: tuple[Tensor, ...]) -> State:
        if self.options.expose_hidden:
            return tuple(part.detach().squeeze(0) for part in rest[-self.state_count :])
        if self._carried and self._carried[0].shape[0] == driven.shape[1]:
            # A copy, as the state may have been made in inference mode or on another device.
            return tuple(part.to(driven, copy=True) for part in self._carried)
        return (driven.new_zeros(driven.shape[1], self.options.num_output),) * self.state_count

    @property
    def _exposed_count(self) -> int:
        return self.state_count if self.options.expose_hidden else 0

    @property
    def _has_static_input(self) -> bool:
        return len(self.node.bottoms) - self._exposed_count == 3


@register("LSTM", options="recurrent_param", bottoms=range(2, 6), tops=range(1, 4))
class LSTM(Recurrent):
    gate_count, state_count = 4, 2

    def step(self, state: State, gates: Tensor, continues: Tensor) -> State:
        return lstm_step(state[1], gates, continues)

    def relies_on_top(self, *bottoms: Shape) -> bool:
        return bottoms[0][0] == 1  # the top of a single step is the hidden state itself


@register("RNN", options="recurrent_param", bottoms=range(2, 5), tops=range(1, 3))
class RNN(Recurrent):
    """Its top is not the hidden state, but a second tanh layer over it."""

    gate_count, state_count = 1, 1

    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        width = self.options.num_output
        return [
            *super().blob_specs(*bottoms),
            BlobSpec("output_weight", (width, width), self.options.weight_filler),
            BlobSpec("output_bias", (width,), self.options.bias_filler),
        ]

    def step(self, state: State, gates: Tensor, continues: Tensor) -> State:
        return (torch.tanh(gates),)

    def output(self, hidden: Tensor, blobs: dict[str, Tensor]) -> Tensor:
        return torch.tanh(F.linear(hidden, blobs["output_weight"], blobs["output_bias"]))


@register("LSTMUnit", bottoms=3, tops=2)
class LSTMUnit(Layer):
    """One step without weights. The tops are the cell and hidden values."""

    def top_shapes(self, cell: Shape, gates: Shape, continues: Shape) -> list[Shape]:
        if len(cell) != 3 or cell[0] != 1:
            raise self.error(f"bottom {self.describe_bottom(0, cell)} must have 3 axes, the first of size 1")
        self.require_shape(1, gates, (*cell[:2], 4 * cell[2]))
        self.require_shape(2, continues, cell[:2])
        return [cell, cell]

    def forward(self, cell: Tensor, gates: Tensor, continues: Tensor) -> list[Tensor]:
        hidden, cell = lstm_step(cell, gates, continues.detach().unsqueeze(2))
        return [cell, hidden]
