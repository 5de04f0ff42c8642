"""The report of a training run."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffe_repro.net.module import Net, to_array
from caffe_repro.proto.blobs import Floats
from caffe_repro.reports.charts import Points, line_chart, picture
from caffe_repro.reports.document import Block, Cell, Document, Facts, Figure, Table
from caffe_repro.solver.metrics import Record

_MOST_FILTERS = 128
_NOT_SCORES = ("kind", "iteration", "epoch", "net")


def training_document(
    net: Net, records: Sequence[Record], facts: dict[str, Cell], accuracies: Sequence[str]
) -> Document:
    """`accuracies` names the outputs that are accuracies."""
    tests = [record for record in records if record.get("kind") == "test"]
    groups = {"training": [record for record in records if record.get("kind") == "train"]}
    for record in tests:
        groups.setdefault(f"test net {record['net']}" if record["net"] else "validation", []).append(record)

    def curves(*names: str) -> dict[str, Points]:
        return {
            group if name == names[0] else f"{group} {name}": [(r["iteration"], r[name]) for r in members if name in r]
            for name in names
            for group, members in groups.items()
        }

    latest = groups.get("validation", [{}])[-1]
    scores = {f"Validation {name}": f"{latest[name]:.1%}" for name in accuracies if name in latest}
    figures = (
        line_chart("Loss", curves("loss"), "iteration"),
        line_chart("Accuracy", curves(*accuracies), "iteration"),
        line_chart("Learning rate", curves("lr"), "iteration", logarithmic=True),
        _first_filters(net),
    )
    blocks: list[Block] = [Facts({**scores, **facts}), *filter(None, figures)]
    if tests:
        names = list(dict.fromkeys(name for record in tests for name in record if name not in _NOT_SCORES))
        rows = [
            (
                r["net"],
                r["iteration"],
                f"{r['epoch']:.1f}",
                *(f"{r[name]:.4f}" if name in r else None for name in names),
            )
            for r in tests
        ]
        blocks.append(Table(("Test net", "Iteration", "Epoch", *names), rows, 0, folded_under="Every test"))
    return Document(f"Training {net.plan.graph.name or net.plan.graph.origin.path.name}", blocks)


def _first_filters(net: Net) -> Figure | None:
    for param, tensor in zip(net.plan.params, net.param_list, strict=True):
        if param.owner.type == "Convolution" and tensor.ndim == 4:
            filters = np.nan_to_num(to_array(tensor[:_MOST_FILTERS]))
            return picture(f"Filters of {param.owner.name}, each stretched to full contrast", _mosaic(filters))
    return None


def _mosaic(filters: Floats) -> NDArray[np.uint8]:
    if filters.shape[1] != 3:
        filters = filters.mean(axis=1, keepdims=True).repeat(3, axis=1)
    count, _, height, width = filters.shape
    columns = math.ceil(math.sqrt(2 * count))
    sheet = np.zeros((math.ceil(count / columns) * (height + 1) + 1, columns * (width + 1) + 1, 4), np.uint8)
    for index, kernel in enumerate(filters):
        top, left = index // columns * (height + 1) + 1, index % columns * (width + 1) + 1
        tile = sheet[top : top + height, left : left + width]
        tile[..., :3] = 127.5 * (1 + kernel.transpose(1, 2, 0) / (np.abs(kernel).max() or 1))
        tile[..., 3] = 255  # the gaps stay transparent
    return sheet
