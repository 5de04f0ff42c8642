"""The part of a net that is exported: its TEST phase, from its sources up to its losses."""

import logging
from collections.abc import Mapping, Sequence

from caffe_repro.errors import all_at_once, did_you_mean, some_of
from caffe_repro.export.support import Target, ends_export, refusal, why_not_exportable
from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.graph.rewrite import pruned
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.proto.positions import MissingFileError
from caffe_repro.proto.schema import Shape

log = logging.getLogger(__name__)


def plan_export(graph: Graph, target: Target, outputs: Sequence[str], input_shapes: Mapping[str, Shape]) -> Plan:
    wanted = _named_outputs(graph, outputs) if outputs else _usual_outputs(graph)
    # An input that is merely handed back is no output.
    part = pruned(graph, [value for value in wanted if not _is_source(graph.producers[value])])
    if not part.outputs:
        raise graph.origin.error("the net computes no output", hint="name a layer's top with --output")
    shapes = dict(input_shapes)
    for node in part.nodes:
        # With a shape for each top that is read, a data layer need not open its data to size its labels.
        if not node.bottoms and all(
            top.name in shapes for top in node.tops if part.readers[top] or top in part.outputs
        ):
            shapes |= {top.name: (1,) for top in node.tops if top.name not in shapes}
    computed = (node for node in part.nodes if node.bottoms or node.tops[0].name not in shapes)
    if refused := [refusal(node, why) for node in computed if (why := why_not_exportable(node.type, target))]:
        raise all_at_once(refused, "layers cannot be exported")
    if left_out := [node.name for node in graph.nodes if node not in part.nodes]:
        log.info("Left out, since no output needs them: %s", some_of(left_out))
    try:
        return plan_net(part, shapes)
    except MissingFileError as error:
        hint = "an export needs only the data's shape; give it as in --input-shape data=1x3x224x224"
        raise MissingFileError(error.problem, error.where, hint) from None


def read_inputs(plan: Plan) -> list[str]:
    """The inputs that the outputs depend on. Labels are usually not among them."""
    return [name for name, value in plan.inputs.items() if plan.graph.readers[value]]


def _is_source(node: Node) -> bool:
    return issubclass(LAYER_TYPES.get(node.type, object), Source)


def _named_outputs(graph: Graph, names: Sequence[str]) -> list[Value]:
    for name in names:
        if name not in graph.blobs:
            raise graph.origin.error(f'the net has no blob named "{name}"', did_you_mean(name, graph.blobs))
    return [graph.blobs[name] for name in dict.fromkeys(names)]


def _usual_outputs(graph: Graph) -> list[Value]:
    """Caffe's outputs, with the predictions that the losses read in place of the losses."""
    dropped: set[Node] = set()
    predictions: list[Value] = []
    for node in graph.nodes:
        if any(graph.producers[bottom] in dropped for bottom in node.bottoms):
            dropped.add(node)
        elif ends_export(node.type):
            dropped.add(node)
            predictions += node.bottoms[: 2 if node.type in ("ContrastiveLoss", "HDF5Output") else 1]
    candidates = {*graph.outputs, *(value for value in predictions if dropped.issuperset(graph.readers[value]))}
    return sorted(
        (value for value in candidates if graph.producers[value] not in dropped), key=lambda value: value.name
    )
