"""Connects a net file's layers through their blob names."""

from dataclasses import replace

from caffe_repro.errors import did_you_mean
from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.graph.state import NetState
from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.prototxt import NetFile
from caffe_repro.proto.schema import PHASES

AUTOMATIC_TOP = "(automatic)"  # Caffe's name for the top that a loss layer need not declare


def build_graph(net: NetFile, state: NetState) -> Graph:
    state = replace(state, stages=state.stages | set(net.definition.state.stage))
    latest: dict[str, Value] = {}
    unread: dict[str, Value] = {}
    left_out: dict[str, Origin] = {}  # by the blobs that they would have made
    nodes = []
    for layer, origin in zip(net.definition.layer, net.layer_origins, strict=True):
        if not state.includes(layer, origin):
            left_out.update(dict.fromkeys(layer.top, origin))
            continue
        for index, name in enumerate(layer.bottom):
            if name not in latest:
                raise origin.at("bottom", index).error(
                    f'bottom "{name}" is not made by any earlier layer in phase {state.phase}',
                    f"the rules of {left_out[name].part} leave it out; choose another phase, stage or level"
                    if name in left_out
                    else did_you_mean(name, latest),
                )
        bottoms = tuple(latest[name] for name in layer.bottom)
        for name in layer.bottom:
            unread.pop(name, None)
        tops = []
        for index, name in enumerate(layer.top):
            if name in latest and layer.bottom[index : index + 1] != [name]:
                raise origin.at("top", index).error(
                    f'top "{name}" is already made by an earlier layer',
                    hint="rename it; a layer works in place only if its bottom and top match by position",
                )
            latest[name] = unread[name] = Value(name)
            tops.append(latest[name])
        if not tops and layer.type.endswith("Loss"):
            tops.append(Value(AUTOMATIC_TOP))
        phase = PHASES[layer.phase] if layer.HasField("phase") else state.phase
        nodes.append(Node(layer, bottoms, tuple(tops), phase, origin))
    if not nodes:
        raise net.origin.error(f"no layer belongs to phase {state.phase}")

    header = schema.NetParameter(**{f.name: value for f, value in net.definition.ListFields() if f.name != "layer"})
    outputs = tuple(unread[name] for name in sorted(unread))
    return Graph(header, state.phase, tuple(nodes), outputs, net.origin)
