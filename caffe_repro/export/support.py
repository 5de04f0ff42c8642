"""Which layer types each export takes. It needs no torch."""

import shlex
from typing import Literal, get_args

from caffe_repro.errors import CaffeReproError
from caffe_repro.graph.ir import Node
from caffe_repro.layers.registry import LAYER_TYPES

Target = Literal["onnx", "torch"]

TARGETS: tuple[Target, ...] = get_args(Target)

# Every other type, a user's own included, is traced.
_RUNS_FOREIGN_CODE = {"Python"}
_SHAPE_DEPENDS_ON_DATA = {"Filter"}
_LOOPS_OVER_DATA = {"DetectionOutput", "ROIPooling"}


def ends_export(type_name: str) -> bool:
    """Whether the type scores or saves a net's results. An export stops before it, and gives those results."""
    known = LAYER_TYPES.get(type_name)
    return type_name in ("Accuracy", "HDF5Output") or bool(known and known.default_loss_weight)


def why_not_exportable(type_name: str, target: Target) -> str | None:
    if ends_export(type_name):
        return "it belongs to training or testing, not to inference"
    if type_name in _RUNS_FOREIGN_CODE:
        return "it runs code outside torch, which cannot be traced"
    if type_name in _SHAPE_DEPENDS_ON_DATA:
        return "the shapes of its tops depend on the data"
    if type_name in _LOOPS_OVER_DATA and target == "onnx":
        return "it loops over its data, which only --to torch can hold"
    return None


def export_targets(type_name: str) -> tuple[Target, ...]:
    """The exports that can hold a layer of this type. A source layer becomes an input."""
    return tuple(target for target in TARGETS if not why_not_exportable(type_name, target))


def refusal(node: Node, reason: str) -> CaffeReproError:
    bottoms = dict.fromkeys(bottom.name for bottom in node.bottoms)
    # --output means a name's last value, so it cannot end the net before a layer that works in place.
    can_cut = bottoms and not any(top.name in bottoms for top in node.tops)
    cut = " ".join(f"--output {shlex.quote(name)}" for name in bottoms)
    hint = f"to export the layers before it, add: {cut}" if can_cut else None
    return node.origin.error(f"cannot be exported: {reason}", hint)
