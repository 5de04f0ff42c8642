"""The reports of `evaluate` and `classify`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe_repro.evaluate.error_rates import ErrorRate, error_rate
from caffe_repro.evaluate.protocol import Evaluation, describe
from caffe_repro.evaluate.views import Pass
from caffe_repro.proto.blobs import Floats
from caffe_repro.reports.document import Block, Document, Facts, Heading, Table


def percent(rate: float) -> str:
    return f"{100 * rate:.2f}%"


def error_table(rates: dict[int, ErrorRate]) -> Table:
    rows = [
        (f"Top-{k}", percent(error.rate), " to ".join(map(percent, error.interval)), error.wrong, error.images)
        for k, error in rates.items()
    ]
    return Table(("", "Error", "95% interval", "Wrong", "Images"), rows)


def evaluation_report(data_name: str, passes: Sequence[Pass], result: Evaluation) -> tuple[Document, dict[str, Any]]:
    rates = {k: error_rate(result.posteriors[0], result.labels, k) for k in (1, 5)}
    members = [[each for each in passes if each.model is model] for model in dict.fromkeys(p.model for p in passes)]
    nets = [
        {
            "net": str(own[0].model.net.plan.graph.origin.path),
            "methods": list(dict.fromkeys(each.method for each in own)),
            "scales": list(dict.fromkeys(each.scale for each in own)),
        }
        for own in members
    ]
    data: dict[str, Any] = {"images": len(result.labels), "precision": passes[0].model.net.precision, "nets": nets}
    for k, error in rates.items():
        data |= {f"top{k}_error": error.rate, f"top{k}_wrong": error.wrong, f"top{k}_interval": error.interval}
    protocol = Table(
        ("Net", "Method"), [(str(n["net"]), describe(own)) for n, own in zip(nets, members, strict=True)], 2
    )
    return Document(
        f"Evaluation on {data_name}", [error_table(rates), protocol, Facts({"Arithmetic": data["precision"]})]
    ), data


def classification_report(
    names: Sequence[str], posteriors: Floats, class_names: Sequence[str], top: int
) -> tuple[Document, list[dict[str, Any]]]:
    blocks: list[Block] = []
    data = []
    for name, row in zip(names, posteriors, strict=True):
        best = [
            (int(label), class_names[label] if label < len(class_names) else f"class {label}", float(row[label]))
            for label in np.argsort(-row, kind="stable")[:top]
        ]
        data.append({"image": name, "top": [dict(zip(("label", "name", "probability"), b, strict=True)) for b in best]})
        rows = [(class_name, str(label), percent(probability)) for label, class_name, probability in best]
        blocks += [Heading(name), Table(("Class", "Label", "Probability"), rows)]
    return Document("Classification", blocks), data
