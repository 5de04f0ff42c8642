"""Weight files: caffemodels of every generation, and HDF5.

Only names and blobs are read. Forks of Caffe give the same field numbers other meanings,
so the layer definitions in a caffemodel cannot be trusted.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from caffe_repro.errors import CaffeReproError, Location, StrPath
from caffe_repro.proto import blobs, hdf5, kinds, schema, wire
from caffe_repro.proto.blobs import BinaryFile, Floats, StoredBlob
from caffe_repro.proto.schema import Message

_NET = schema.NetParameter
_LAYER_CLASSES = {
    _NET.LAYER_FIELD_NUMBER: schema.LayerParameter,
    _NET.LAYERS_FIELD_NUMBER: schema.V1LayerParameter,
}


@dataclass
class StoredLayer:
    name: str = ""
    blobs: list[StoredBlob] = field(default_factory=list)


@dataclass(frozen=True)
class Weights:
    path: Path
    layers: list[StoredLayer]
    class_names: tuple[str, ...] = ()
    shares_by_owner: bool = False  # HDF5 stores a shared blob under its first user only


@dataclass(frozen=True)
class LayerToSave:
    definition: Message
    values: Sequence[Floats]
    owned: Sequence[bool]
    diffs: Sequence[Floats] = ()


def read_weights(path: StrPath) -> Weights:
    path = Path(path)
    if kinds.checked_head(path).startswith(kinds.HDF5_SIGNATURE):
        return _read_hdf5(path)
    layers: list[StoredLayer] = []
    class_names = []
    with blobs.open_binary(path, "caffemodel") as binary:
        try:
            for part in binary.fields():
                if part.number in _LAYER_CLASSES:
                    layers.append(StoredLayer())
                    _read_layer(binary, part, _LAYER_CLASSES[part.number], layers[-1])
                elif part.number == _NET.CLASS_NAME_FIELD_NUMBER:
                    class_names.append(binary.text(part))
        except wire.CutShortError as cut:
            if cut.field is None or cut.field.number not in _LAYER_CLASSES:
                raise
            last = StoredLayer()
            with suppress(wire.WireError):
                _read_layer(binary, cut.field, _LAYER_CLASSES[cut.field.number], last)
            where = Location(path, part=f'layer "{last.name}"' if last.name else f"layer {len(layers) + 1}")
            raise CaffeReproError("the file is cut short", where, hint="copy or download it again") from cut
        if not layers:
            raise wire.WireError
    # A ReLU may bear its convolution's name, and must not pass for that layer without its blobs.
    weighted = {layer.name for layer in layers if layer.blobs}
    return Weights(path, [layer for layer in layers if layer.blobs or layer.name not in weighted], tuple(class_names))


def _read_layer(binary: BinaryFile, within: wire.Field, generation: Message, layer: StoredLayer) -> None:
    for part in binary.fields(within):
        if part.number == generation.NAME_FIELD_NUMBER:
            layer.name = binary.text(part)
        elif part.number == generation.BLOBS_FIELD_NUMBER:
            layer.blobs.append(binary.blob(part))
        elif generation is schema.V1LayerParameter and part.number == generation.LAYER_FIELD_NUMBER:
            _read_layer(binary, part, schema.V0LayerParameter, layer)


def write_weights(path: StrPath, net_name: str, layers: Sequence[LayerToSave], class_names: Sequence[str] = ()) -> None:
    """Writes HDF5 if the name ends in .h5, else a caffemodel."""
    if Path(path).suffix == ".h5":
        _write_hdf5(Path(path), layers, class_names)
        return
    chunks: list[wire.Chunk] = [_NET(name=net_name, class_name=class_names).SerializeToString()]
    for layer in layers:
        definition = schema.copy_of(layer.definition)
        definition.ClearField("blobs")
        parts: list[wire.Chunk] = [definition.SerializePartialToString()]
        for values, diff in zip_longest(layer.values, layer.diffs):
            parts += wire.delimited(definition.BLOBS_FIELD_NUMBER, blobs.encode(values, diff))
        chunks += wire.delimited(_NET.LAYER_FIELD_NUMBER, parts)
    blobs.write_message(path, chunks)


def _read_hdf5(path: Path) -> Weights:
    with hdf5.reading(path, "weight file") as file:
        by_layer: dict[str, dict[int, Floats]] = {}
        for name, values in hdf5.arrays_under(file["data"]):
            layer, _, index = name.rpartition("/")
            by_layer.setdefault(layer, {})[int(index)] = values
        layers = [StoredLayer(name, [StoredBlob(found[i]) for i in sorted(found)]) for name, found in by_layer.items()]
        class_names = tuple(file["class_names"].asstr()) if "class_names" in file else ()
    return Weights(path, layers, class_names, shares_by_owner=True)


def _write_hdf5(path: Path, layers: Sequence[LayerToSave], class_names: Sequence[str]) -> None:
    with hdf5.writing(path) as file:
        for layer in layers:
            group = file.require_group(f"data/{layer.definition.name}")
            for index, values in enumerate(layer.values):
                if layer.owned[index]:
                    group[str(index)] = values
            for index, diff in enumerate(layer.diffs):
                file[f"diff/{layer.definition.name}/{index}"] = diff
        if class_names:
            file["class_names"] = list(class_names)
