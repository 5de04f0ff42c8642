"""The net's parameters: who owns each, who shares it, and how fast it learns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from caffe_repro.errors import counted
from caffe_repro.graph.ir import Node
from caffe_repro.layers import BlobSpec
from caffe_repro.layers.fillers import check_filler, gives_zeros
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message, Shape, enum_name, format_shape

_MULTIPLIERS = ("lr_mult", "decay_mult")


@dataclass(frozen=True, eq=False)
class Param:
    owner: Node  # the first layer that uses it
    position: int  # among the owner's blobs
    spec: BlobSpec
    lr_mult: float
    decay_mult: float

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def starts_at_zero(self) -> bool:
        return not self.owner.definition.blobs and gives_zeros(self.spec.filler)


@dataclass
class _Entry:
    owner: Node
    position: int
    spec: BlobSpec
    multipliers: dict[str, float] = field(default_factory=dict)  # those that some user has written


class ParamTable:
    """Collects parameters layer by layer. Equal `param.name`s mean one array."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._shared: dict[str, int] = {}
        self._weighted_layers: dict[str, Node] = {}

    def add(self, node: Node, specs: Sequence[BlobSpec]) -> tuple[int, ...]:
        settings = node.definition.param
        if len(settings) > len(specs):
            raise node.origin.at("param", len(specs)).error(
                f"it has {counted(len(settings), 'param block')} for {counted(len(specs), 'blob')}"
            )
        if specs and (twin := self._weighted_layers.setdefault(node.name, node)) is not node:
            raise node.origin.error(
                f"the layer on line {twin.origin.location.line} has the same name, and weights are stored by name",
                hint="rename one of them",
            )
        return tuple(
            self._add_one(node, position, spec, settings[position] if position < len(settings) else schema.ParamSpec())
            for position, spec in enumerate(specs)
        )

    def _add_one(self, node: Node, position: int, spec: BlobSpec, setting: Message) -> int:
        origin = node.origin.at("param", position)
        index = self._shared.setdefault(setting.name, len(self._entries)) if setting.name else len(self._entries)
        if index == len(self._entries):
            if spec.filler is not None:
                check_filler(spec.filler, spec.shape, node.origin)
            self._entries.append(_Entry(node, position, spec))
        entry = self._entries[index]
        permissive = enum_name(setting, "share_mode") == "PERMISSIVE"
        if spec.shape != entry.spec.shape and not (permissive and math.prod(spec.shape) == math.prod(entry.spec.shape)):
            raise origin.error(
                f'shared param "{setting.name}" is {format_shape(spec.shape)} here, '
                f'but {format_shape(entry.spec.shape)} in layer "{entry.owner.name}"'
            )
        for name in filter(setting.HasField, _MULTIPLIERS):
            if entry.multipliers.setdefault(name, getattr(setting, name)) != getattr(setting, name):
                raise origin.error(f'shared param "{setting.name}" has another {name} in an earlier layer')
        return index

    def params(self) -> tuple[Param, ...]:
        return tuple(
            Param(
                entry.owner,
                entry.position,
                entry.spec,
                *(0.0 if entry.spec.is_statistic else entry.multipliers.get(name, 1.0) for name in _MULTIPLIERS),
            )
            for entry in self._entries
        )
