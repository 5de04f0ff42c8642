"""What is in a file, as data for --json and as a document."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from caffe_repro.errors import CaffeReproError
from caffe_repro.graph.ir import Graph
from caffe_repro.net.patterns import convolution_blocks, fp8_convolutions
from caffe_repro.net.plan import plan_net
from caffe_repro.net.reading import read_graph, read_net_or_solver
from caffe_repro.net.summary import LayerSummary, summarize
from caffe_repro.proto import kinds
from caffe_repro.proto.blobs import read_blob_file
from caffe_repro.proto.positions import MissingFileError
from caffe_repro.proto.prototxt import SolverFile
from caffe_repro.proto.schema import Phase, Shape, format_shape
from caffe_repro.proto.solver_state import read_state
from caffe_repro.proto.weights import read_weights
from caffe_repro.reports.document import Block, Document, Facts, Paragraph, Table

_RECORDS_SAMPLED = 200


class Inspection(NamedTuple):
    data: dict[str, Any]
    document: Document


def inspect_file(
    path: Path, phase: Phase = "TEST", stages: Iterable[str] = (), level: int = 0, show_fusion: bool = False
) -> Inspection:
    if path.is_dir() or path.suffix in (".mdb", ".tar"):
        return _records(path)
    if path.is_file() and kinds.is_binary(path):
        return _binary(path)
    file = read_net_or_solver(path)
    return _solver(file) if isinstance(file, SolverFile) else _net(read_graph(file, phase, stages, level), show_fusion)


def _binary(path: Path) -> Inspection:
    if ".solverstate" in path.suffixes:
        return _state(path)
    if path.suffix != ".caffemodel":
        with suppress(CaffeReproError):
            return _mean(path)
    return _weights(path)


def shapes_text(shapes: Iterable[Shape]) -> str:
    return ", ".join(map(format_shape, shapes))


def layer_table(layers: list[LayerSummary], folded_under: str | None = None) -> Table:
    rows = [
        (
            layer.name,
            layer.type,
            shapes_text(layer.top_shapes),
            layer.params or None,
            layer.multiply_accumulates or None,
            format_shape(layer.receptive_field) if layer.receptive_field else None,
        )
        for layer in layers
    ]
    columns = ("Layer", "Type", "Output", "Parameters", "MACs per sample", "Receptive field")
    return Table(columns, rows, text_columns=3, folded_under=folded_under)


def _net(graph: Graph, show_fusion: bool) -> Inspection:
    title = f"Net {graph.name or graph.origin.path.name}, phase {graph.phase}"
    data: dict[str, Any] = {"kind": "net", "name": graph.name, "phase": graph.phase}
    try:
        plan = plan_net(graph)
    except MissingFileError as missing:
        note = f"Shapes come from the data, which is absent. {missing.where}: {missing.problem}"
        rows = [(n.name, n.type, ", ".join(n.definition.bottom), ", ".join(n.definition.top)) for n in graph.nodes]
        data |= {"blobs": dict.fromkeys(graph.blobs), "params": None, "param_count": None, "note": note}
        data["layers"] = [{"name": node.name, "type": node.type} for node in graph.nodes]
        table = Table(("Layer", "Type", "Bottoms", "Tops"), rows, text_columns=4)
        return Inspection(data, Document(title, [table], [Paragraph(note)]))

    layers = summarize(plan)
    work = sum(layer.multiply_accumulates for layer in layers)
    data |= {
        "blobs": {name: plan.shapes[value] for name, value in graph.blobs.items()},
        "params": {layer.name: layer.blob_shapes for layer in layers if layer.blob_shapes},
        "param_count": plan.param_count,
        "multiply_accumulates": work,
        "layers": [asdict(layer) for layer in layers],
    }
    totals = Facts({"Layers": len(layers), "Parameters": plan.param_count, "Multiply-accumulates per sample": work})
    blocks = convolution_blocks(plan, [*graph.outputs, *plan.loss_weights])
    data["fused"] = [[planned.node.name for planned in block] for block in blocks]
    data["fp8"] = [planned.node.name for planned in fp8_convolutions(plan)]
    steps = [(" + ".join(names), "FP8" if names[0] in data["fp8"] else "bf16") for names in data["fused"]]
    fused = Table(("Run as one step; every other layer runs alone", "With --precision fp8"), steps, text_columns=2)
    return Inspection(data, Document(title, [layer_table(layers), *([fused] if show_fusion else [])], [totals]))


def _solver(solver: SolverFile) -> Inspection:
    definition = solver.definition
    settings = json_format.MessageToDict(definition, preserving_proto_field_name=True)
    rows = [(name, "(written inline)" if name.endswith("net_param") else _setting(v)) for name, v in settings.items()]
    blocks: list[Block] = [Table(("Setting", "Value"), rows, text_columns=2)]
    for written in filter(None, (definition.net, definition.train_net, *definition.test_net)):
        try:
            blocks.append(Paragraph(f"Net file: {solver.origin.find(written, 'net file')}"))
        except MissingFileError as missing:
            blocks.append(Paragraph(f"The {missing.problem}."))
    document = Document(f"{definition.type} solver {solver.origin.path.name}", blocks)
    return Inspection({"kind": "solver", "type": definition.type, "settings": settings}, document)


def _setting(value: Any) -> str:
    """Much as prototxt spells it."""
    if isinstance(value, dict):
        return " ".join(["{", *(f"{name}: {_setting(inner)}" for name, inner in value.items()), "}"])
    if isinstance(value, list):
        return ", ".join(map(_setting, value))
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _weights(path: Path) -> Inspection:
    weights = read_weights(path)
    shapes = {layer.name: [blob.values.shape for blob in layer.blobs] for layer in weights.layers if layer.blobs}
    counts = {name: sum(map(math.prod, blobs)) for name, blobs in shapes.items()}
    table = Table(("Layer", "Blobs", "Parameters"), [(n, shapes_text(shapes[n]), counts[n]) for n in shapes], 2)
    total = sum(counts.values())
    data = {"kind": "weights", "params": shapes, "param_count": total, "class_names": weights.class_names}
    facts = Facts({"Parameters": total, "Class names": len(weights.class_names) or "none"})
    return Inspection(data, Document(f"Weights {path.name}", [table], [facts]))


def _state(path: Path) -> Inspection:
    state = read_state(path)
    header = state.header
    data = {
        "kind": "solverstate",
        "iter": header.iter,
        "learned_net": header.learned_net,
        "history": len(state.history),
    }
    facts = Facts({"Iteration": header.iter, "Weights": header.learned_net, "History blobs": len(state.history)})
    return Inspection(data, Document(f"Solver state {path.name}", [facts]))


def _mean(path: Path) -> Inspection:
    mean = read_blob_file(path, "mean file")
    pixel = mean.mean(axis=(-2, -1), dtype=float).ravel().tolist() if mean.ndim >= 2 else mean.ravel().tolist()
    facts = Facts({"Shape": format_shape(mean.shape), "Mean pixel": ", ".join(f"{value:.3f}" for value in pixel)})
    return Inspection(
        {"kind": "mean", "shape": mean.shape, "mean_pixel": pixel}, Document(f"Mean {path.name}", [facts])
    )


def _records(path: Path) -> Inspection:
    from caffe_repro.data.images import describe_size  # OpenCV is slow to import
    from caffe_repro.data.opening import open_records

    records = open_records(path)
    sample = range(0, len(records), math.ceil(len(records) / _RECORDS_SAMPLED))
    read = (records.read(index, "stored") for index in sample)
    sizes, labels = zip(*((describe_size(image), label) for image, label in read), strict=True)
    data = {
        "kind": "data",
        "records": len(records),
        "first_record": records.name(0),
        "class_names": records.class_names,
        "shrunk_to": records.shrunk_to,
        "sorted_by_class": records.is_sorted_by_class(),
        "sample": {"records": len(sample), "sizes": dict(Counter(sizes)), "label_range": (min(labels), max(labels))},
    }
    facts = Facts(
        {
            "Records": len(records),
            "First record": records.name(0),
            "Classes": len(records.class_names) or "not named",
            "Order": "sorted by class" if data["sorted_by_class"] else "mixed",
            f"Labels, in a sample of {len(sample)}": f"{min(labels)} to {max(labels)}",
        }
    )
    table = Table(("Commonest sizes in the sample", "Records"), Counter(sizes).most_common(5))
    return Inspection(data, Document(f"Data {path.name}", [facts, table]))
