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
    def readers(self) -> dict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for bottom in node.bottoms:
                readers[bottom].append(node)
        return {value: readers[value] for value in self.producers}
