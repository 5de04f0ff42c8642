"""Layer classes by Caffe type name."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from caffe_repro.errors import CaffeReproError, all_at_once, did_you_mean
from caffe_repro.graph.ir import Node
from caffe_repro.layers.base import Layer
from caffe_repro.layers.own_options import options_class
from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin

LayerClass = TypeVar("LayerClass", bound=type[Layer])

LAYER_TYPES: dict[str, type[Layer]] = {}


def at_least(count: int) -> range:
    return range(count, sys.maxsize)


def register(
    *type_names: str,
    options: str | None = None,
    fields: Mapping[str, Any] | None = None,
    bottoms: int | range = 1,
    tops: int | range = 1,
) -> Callable[[LayerClass], LayerClass]:
    """`options` names the layer's block of options. If the schema lacks it, `fields` gives their defaults."""
    in_schema = options in schema.LayerParameter.DESCRIPTOR.fields_by_name
    if options and not in_schema and fields is None:
        raise CaffeReproError(f'the schema has no "{options}"', hint="declare its fields: fields={name: default}")
    if fields is not None and (in_schema or not options):
        raise CaffeReproError("fields needs a name of its own in options, which the schema does not have")

    def add(layer_class: LayerClass) -> LayerClass:
        layer_class.options_field = options
        layer_class.own_options = options_class(options, fields) if options and fields is not None else None
        layer_class.bottom_counts = bottoms if isinstance(bottoms, range) else range(bottoms, bottoms + 1)
        layer_class.top_counts = tops if isinstance(tops, range) else range(tops, tops + 1)
        for name in type_names:
            if name in LAYER_TYPES:
                raise CaffeReproError(f'layer type "{name}" is already registered')
            LAYER_TYPES[name] = layer_class
        return layer_class

    return add


def own_option_names() -> set[str]:
    return {known.options_field for known in LAYER_TYPES.values() if known.options_field and known.own_options}


def unknown_types(typed: Iterable[tuple[str, Origin]]) -> list[CaffeReproError]:
    """One error for each distinct unknown type, at its first use."""
    first_uses: dict[str, Origin] = {}
    for name, origin in typed:
        if name not in LAYER_TYPES:
            first_uses.setdefault(name, origin)
    otherwise = "docs/layers.md lists the known types, and shows how to register your own"
    return [
        origin.at("type").error(f'unknown layer type "{name}"', did_you_mean(name, LAYER_TYPES) or otherwise)
        for name, origin in first_uses.items()
    ]


def create_layers(nodes: tuple[Node, ...]) -> list[Layer]:
    if unknown := unknown_types((node.type, node.origin) for node in nodes):
        raise all_at_once(unknown, "unknown layer types")
    return [_create(node) for node in nodes]


def _create(node: Node) -> Layer:
    layer_class = LAYER_TYPES[node.type]
    for what, count, allowed in (
        ("bottom", len(node.bottoms), layer_class.bottom_counts),
        ("top", len(node.tops), layer_class.top_counts),
    ):
        if count not in allowed:
            raise node.origin.error(f"it takes {_describe(allowed)} {what} blobs, but has {count}")
    return layer_class(node)


def _describe(counts: range) -> str:
    if counts.stop == sys.maxsize:
        return f"at least {counts.start}"
    return f"{counts.start}" if len(counts) == 1 else f"{counts.start} to {counts[-1]}"
