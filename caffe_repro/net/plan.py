"""A graph with its shapes inferred and its parameters declared. Making one allocates nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from caffe_repro.errors import CaffeReproError, counted, some_of
from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.layers import BlobSpec, Layer
from caffe_repro.layers.in_place import check_in_place_work
from caffe_repro.layers.registry import create_layers
from caffe_repro.layers.sources import Source
from caffe_repro.net.params import Param, ParamTable
from caffe_repro.proto.schema import Shape, format_shape

Shapes = dict[Value, Shape]


@dataclass(frozen=True, eq=False)
class PlannedLayer:
    layer: Layer
    specs: tuple[BlobSpec, ...]
    params: tuple[int, ...]  # for each spec, its place in Plan.params
    loss_weights: tuple[float, ...]  # for each top

    @property
    def node(self) -> Node:
        return self.layer.node


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    layers: tuple[PlannedLayer, ...]
    params: tuple[Param, ...]  # in the order of Caffe's solver history; a shared one stands once
    shapes: Shapes

    @cached_property
    def sources(self) -> list[Source]:
        return [planned.layer for planned in self.layers if isinstance(planned.layer, Source)]

    @cached_property
    def inputs(self) -> dict[str, Value]:
        return {top.name: top for source in self.sources for top in source.node.tops}

    @cached_property
    def loss_weights(self) -> dict[Value, float]:
        pairs = (pair for planned in self.layers for pair in zip(planned.node.tops, planned.loss_weights, strict=True))
        return {top: weight for top, weight in pairs if weight}

    @property
    def param_count(self) -> int:
        return sum(math.prod(param.shape) for param in self.params)

    def bottom_shapes(self, node: Node) -> list[Shape]:
        return [self.shapes[bottom] for bottom in node.bottoms]

    def reshapes_params(self, planned: PlannedLayer) -> bool:
        """Whether, by PERMISSIVE sharing, the layer sees a parameter in another shape than its owner's."""
        blobs = zip(planned.params, planned.specs, strict=True)
        return any(self.params[index].shape != spec.shape for index, spec in blobs)

    def shapes_for(self, input_shapes: Mapping[str, Shape]) -> Shapes:
        """All shapes for other inputs, which must suit the same parameters."""
        shapes = {value: input_shapes.get(name, self.shapes[value]) for name, value in self.inputs.items()}
        for planned in self.layers:
            if isinstance(planned.layer, Source):
                continue
            bottoms = _infer(planned.layer, shapes)
            for needed, spec in zip(planned.layer.blob_specs(*bottoms), planned.specs, strict=True):
                if needed.shape != spec.shape:
                    raise planned.layer.error(
                        f"bottom {planned.layer.describe_bottom(0, bottoms[0])} needs a {spec.name} of shape "
                        f"{format_shape(needed.shape)}, but the layer's is {format_shape(spec.shape)}",
                        hint="the net was built for " + self.describe_inputs(),
                    )
        return shapes

    def describe_inputs(self) -> str:
        return some_of(f"{name} {format_shape(self.shapes[value])}" for name, value in self.inputs.items())


def plan_net(graph: Graph, input_shapes: Mapping[str, Shape] | None = None) -> Plan:
    """`input_shapes` stand in for what source layers would declare, so their data need not exist."""
    given = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
    shapes: Shapes = {}
    table = ParamTable()
    planned = []
    for layer in create_layers(graph.nodes):
        tops = layer.node.tops
        all_given = all(top.name in given for top in tops)
        if tops and all_given and not layer.node.bottoms and not isinstance(layer, Source):
            layer = Source(layer.node)  # DummyData or a Python data layer, whose tops the caller will give
        if isinstance(layer, Source):
            declared = [()] * len(tops) if all_given else layer.top_shapes()
            shapes.update((top, given.pop(top.name, shape)) for top, shape in zip(tops, declared, strict=True))
            _check_sizes(layer, shapes)
            specs = []
        else:
            specs = layer.blob_specs(*_infer(layer, shapes))
        planned.append(PlannedLayer(layer, tuple(specs), table.add(layer.node, specs), _loss_weights(layer)))
    if given:
        raise CaffeReproError(f"the net has no input named {some_of(given)}", graph.origin.path)
    check_in_place_work(graph, [each.layer for each in planned], shapes)
    return Plan(graph, tuple(planned), table.params(), shapes)


def _infer(layer: Layer, shapes: Shapes) -> list[Shape]:
    """Adds the layer's top shapes to `shapes`, and returns its bottom shapes."""
    bottoms = [shapes[bottom] for bottom in layer.node.bottoms]
    tops = [tuple(shape) for shape in layer.top_shapes(*bottoms)]
    if len(tops) != len(layer.node.tops):
        raise layer.error(f"it gives {counted(len(tops), 'shape')} for {counted(len(layer.node.tops), 'top')}")
    shapes.update(zip(layer.node.tops, tops, strict=True))
    _check_sizes(layer, shapes)
    return bottoms


def _check_sizes(layer: Layer, shapes: Shapes) -> None:
    for top in layer.node.tops:
        if min(shapes[top], default=0) < 0:
            raise layer.error(f'top "{top.name}" would have shape {format_shape(shapes[top])}')


def _loss_weights(layer: Layer) -> tuple[float, ...]:
    written, tops = tuple(layer.node.definition.loss_weight), len(layer.node.tops)
    if written and len(written) != tops:
        raise layer.node.origin.at("loss_weight").error(
            f"it has {counted(len(written), 'loss weight')} for {counted(tops, 'top')}"
        )
    return written or (layer.default_loss_weight, *[0.0] * tops)[:tops]
