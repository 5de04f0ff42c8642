"""Refuses the in-place work that in Caffe silently changes a forward result.

Here every layer gets a fresh top, so such a net would compute what its file says. Its trained weights,
though, have only ever met what Caffe did.
"""

from collections.abc import Mapping, Sequence

from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.layers.base import Layer
from caffe_repro.proto.schema import Shape

_RENAME = "give the top a name of its own; the layer then computes what the file says"


def check_in_place_work(graph: Graph, layers: Sequence[Layer], shapes: Mapping[Value, Shape]) -> None:
    memory: dict[Value, list[Value]] = {}  # the values that one piece of Caffe's memory holds at present
    relied_on: dict[Value, Node] = {}
    overwritten: dict[Value, Node] = {}
    for layer in layers:
        node = layer.node
        for bottom in node.bottoms:
            if bottom in overwritten:
                raise _overwrites(overwritten[bottom], bottom, f'layer "{node.name}" reads later')
        for slot, top in enumerate(node.tops):
            in_place = node.is_in_place(slot)
            if in_place and (layer.breaks_in_place or shapes[top] != shapes[node.bottoms[slot]]):
                raise node.origin.at("top", slot).error("in Caffe this layer gives wrong values in place", _RENAME)
            if node.bottoms and (in_place or layer.shares_memory):
                held = memory[top] = memory[node.bottoms[slot if in_place else 0]]
            else:
                held = memory[top] = []
                if layer.relies_on_top(*(shapes[bottom] for bottom in node.bottoms)):
                    relied_on[top] = node
            if in_place and _changes_values(layer):
                if held[0] in relied_on:
                    raise _overwrites(node, held[0], f'layer "{relied_on[held[0]].name}" needs on the next pass')
                overwritten.update(dict.fromkeys(held, node))
                held.clear()
            held.append(top)
    for output in graph.outputs:
        if output in overwritten:
            raise _overwrites(overwritten[output], output, "is an output of the net")


def _changes_values(layer: Layer) -> bool:
    return not layer.shares_memory and (layer.node.type != "Dropout" or layer.is_random)


def _overwrites(node: Node, value: Value, why_it_matters: str) -> Exception:
    return node.origin.at("top").error(
        f'in Caffe, working in place here would also overwrite "{value.name}", which {why_it_matters}', _RENAME
    )
