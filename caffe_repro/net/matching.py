"""Which stored blobs go to which parameters: by layer name, then by position, as in Caffe."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from caffe_repro.errors import CaffeReproError, Location, counted, some_of
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.proto import blobs
from caffe_repro.proto.blobs import Floats, StoredBlob
from caffe_repro.proto.schema import format_shape
from caffe_repro.proto.weights import Weights

_RENAME_TO_RESET = (
    "these weights may belong to another net; to fine-tune, give the layer a new name, so that it starts afresh "
    "(train-from-prototxt: --fresh LAYER)"
)


@dataclass
class Match:
    values: dict[int, Floats] = field(default_factory=dict)  # by place in Plan.params
    copied: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)  # layers that keep their fillers' values
    class_names: tuple[str, ...] = ()


def match_weights(
    plan: Plan, files: Sequence[Weights], allow_fresh: bool = False, only: Collection[str] | None = None
) -> Match:
    """Later files win. Unless `allow_fresh`, every layer with blobs must get them."""
    match = Match()
    weighted = {planned.node.name: planned for planned in plan.layers if planned.specs}
    for file in files:
        stored = [layer for layer in file.layers if layer.name in weighted and (only is None or layer.name in only)]
        if weighted and not stored:
            raise CaffeReproError(
                "none of its layers is in the net, so nothing would be loaded",
                file.path,
                hint=f"it has {some_of(layer.name for layer in file.layers if layer.blobs)}; "
                f"the net has {some_of(weighted)}",
            )
        for layer in stored:
            where = Location(file.path, part=f'layer "{layer.name}"')
            match.values |= _fit(plan, weighted[layer.name], layer.blobs, where, file.shares_by_owner)
        match.class_names = file.class_names or match.class_names

    match.values = inline_values(plan) | match.values
    for name, planned in weighted.items():
        (match.copied if all(index in match.values for index in planned.params) else match.fresh).append(name)
    if files and match.fresh and not allow_fresh:
        raise CaffeReproError(
            f"it has no weights for these layers of the net: {some_of(match.fresh)}",
            files[-1].path,
            hint="it is cut short, or belongs to another net",
        )
    return match


def inline_values(plan: Plan) -> dict[int, Floats]:
    """Blobs written inside a layer's definition take the place of its fillers."""
    values: dict[int, Floats] = {}
    for planned in plan.layers:
        if written := planned.node.definition.blobs:
            origin = planned.node.origin.at("blobs")
            try:
                stored = [blobs.from_message(blob) for blob in written]
            except ValueError as error:
                raise origin.error(str(error)) from error
            values = _fit(plan, planned, stored, origin.location) | values
    return values


def _fit(
    plan: Plan, planned: PlannedLayer, stored: list[StoredBlob], where: Location, owned_only: bool = False
) -> dict[int, Floats]:
    targets = list(zip(planned.specs, planned.params, strict=True))
    if owned_only and len(stored) < len(targets):
        targets = [(spec, index) for spec, index in targets if plan.params[index].owner is planned.node]
    if len(stored) != len(targets):
        raise CaffeReproError(
            f"it has {counted(len(stored), 'blob')}, but the net's layer has {len(targets)}", where, _RENAME_TO_RESET
        )
    for blob, (spec, _) in zip(stored, targets, strict=True):
        if not blob.fits(spec.shape):
            raise CaffeReproError(
                f"its {spec.name} is {format_shape(blob.values.shape)}, but the net's is {format_shape(spec.shape)}",
                where,
                _RENAME_TO_RESET,
            )
    return {
        index: blob.values.reshape(plan.params[index].shape) for blob, (_, index) in zip(stored, targets, strict=True)
    }
