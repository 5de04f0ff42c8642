"""Pure graph-to-graph tools."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.proto.schema import Message


def upstream(graph: Graph, values: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that `values` depend on, in order."""
    needed, nodes = set(values), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.tops):
            needed.update(node.bottoms)
            nodes.append(node)
    return tuple(reversed(nodes))


def pruned(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """Just the part of the graph that computes `outputs`."""
    return replace(graph, nodes=upstream(graph, outputs), outputs=tuple(outputs))


def with_definition(graph: Graph, node: Node, definition: Message) -> Graph:
    """The same wiring, with one layer defined anew."""
    return replace(graph, nodes=tuple(replace(n, definition=definition) if n is node else n for n in graph.nodes))


def without_idle_inputs(graph: Graph) -> Graph:
    """Less the Input layers that nothing reads, such as an `input:` left over from a deploy file."""
    idle = {node for node in graph.nodes if node.type == "Input" and not any(map(graph.readers.get, node.tops))}
    outputs = tuple(output for output in graph.outputs if graph.producers[output] not in idle)
    return replace(graph, nodes=tuple(node for node in graph.nodes if node not in idle), outputs=outputs)
