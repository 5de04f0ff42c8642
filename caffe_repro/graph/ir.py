"""Nodes and values. An in-place layer makes a fresh value, so each value has one producer."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import Message, Phase


@dataclass(frozen=True, eq=False)
class Value:
    name: str  # Caffe's blob name, which in-place layers reuse


@dataclass(frozen=True, eq=False)
class Node:
    definition: Message  # a LayerParameter; never changed once it is in a node
    bottoms: tuple[Value, ...]
    tops: tuple[Value, ...]
    phase: Phase
    origin: Origin

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def type(self) -> str:
        return self.definition.type

    def is_in_place(self, slot: int = 0) -> bool:
        """Whether Caffe would write this top over the bottom at the same position."""
        return slot < min(len(self.bottoms), len(self.tops)) and self.bottoms[slot].name == self.tops[slot].name


@dataclass(frozen=True, eq=False)
class Graph:
    header: Message  # the NetParameter, less its layers
    phase: Phase
    nodes: tuple[Node, ...]  # in file order, which is the order of execution
    outputs: tuple[Value, ...]  # sorted by name, as Caffe numbers them
    origin: Origin

    @property
    def name(self) -> str:
        return self.header.name

    @cached_property
    def blobs(self) -> dict[str, Value]:
        """What each blob name holds once the net has run: the last value written to it."""
        return {top.name: top for node in self.nodes for top in node.tops}

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {top: node for node in self.nodes for top in node.tops}

    @cached_property
    def overwriters(self) -> dict[Value, Node]:
        """The values that are replaced in place, each with the layer that does it."""
        return {b: node for node in self.nodes for slot, b in enumerate(node.bottoms) if node.is_in_place(slot)}

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for bottom in node.bottoms:
                readers[bottom].append(node)
        return {value: readers[value] for value in self.producers}
