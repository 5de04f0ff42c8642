"""The report of `verify layers`."""

import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from caffe_repro.errors import some_of
from caffe_repro.proto.schema import format_shape
from caffe_repro.reports.document import Block, Document, Facts, Paragraph, Status, Table
from caffe_repro.reports.layer_drawing import ASPECTS, error_text, net_figure
from caffe_repro.verify.comparison import Aspect, Comparison, LayerResult, Measure

_KINDS = {"top": "top", "bottom_diff": "gradient of bottom", "blob_diff": "gradient of blob"}
_JSON_KEYS: dict[Aspect, str] = {
    "forward": "own_forward_error",
    "gradient": "own_gradient_error",
    "end to end": "end_to_end_error",
}
_HOW_TO_READ = (
    "Errors are relative to the blob's largest value. A layer's own errors come from giving it the other side's "
    "bottoms and top diffs, and only they can fail it. The end-to-end error includes all that it inherited."
)


def divergence_text(layer: LayerResult) -> str:
    return f'layer "{layer.name}" ({layer.type}) is the first to diverge: {layer.problem}'


def comparison_document(comparison: Comparison) -> Document:
    verdicts = Counter(layer.verdict for layer in comparison.layers)
    headline = {
        "Layers that agree": f"{verdicts['agrees']} of {verdicts['agrees'] + verdicts['differs']}",
        **{f"Worst {title.lower()} error": error_text(comparison.worst(a)) or "none" for a, title in ASPECTS.items()},
        "Tolerance": f"{comparison.tolerance:g}",
    }
    blocks: list[Block] = [
        *_findings(comparison),
        Facts({**headline}),
        Paragraph(_HOW_TO_READ, "muted"),
        net_figure(comparison),
        _array_table(comparison),
    ]
    return Document(f"{Path(comparison.net).name} against {comparison.against}", blocks)


def _findings(comparison: Comparison) -> list[Paragraph]:
    first, tolerance = comparison.first_divergence, comparison.tolerance
    if first:
        findings = [Paragraph(f"The {divergence_text(first)}.", "bad")]
    elif any(layer.verdict == "agrees" for layer in comparison.layers):
        findings = [Paragraph(f"Every layer that was compared agrees with {comparison.against}.", "good")]
    else:
        findings = [Paragraph("The net has no layer that can be compared.")]
    if not first and (comparison.worst("end to end") or 0) > tolerance:
        findings.append(Paragraph("End to end some blobs are further apart, because this net amplifies rounding."))
    excused = [layer.name for layer in comparison.layers if any(_is_rounding(m, tolerance) for m in layer.measures)]
    if excused:
        findings.append(Paragraph(f"Above the tolerance, but within what float32 can resolve: {some_of(excused)}."))
    if random := [layer.name for layer in comparison.layers if layer.verdict == "random"]:
        findings.append(Paragraph(f"Random, so their tops were taken from the other side: {some_of(random)}."))
    return findings


def _is_rounding(measure: Measure, tolerance: float) -> bool:
    return tolerance < measure.own_error <= measure.allowed


def _array_table(comparison: Comparison) -> Table:
    rows: list[tuple[str | None, ...]] = []
    statuses: dict[int, Status] = {}
    for layer in comparison.layers:
        if not layer.measures:
            statuses[len(rows)] = "bad" if layer.problem else "muted"
            rows.append((layer.name, layer.type, None, layer.verdict, None, None, None))
        for number, measure in enumerate(layer.measures):
            if not measure.agrees:
                statuses[len(rows)] = "bad"
            agreement = "rounding" if _is_rounding(measure, comparison.tolerance) else "agrees"
            rows.append(
                (
                    *((None, None) if number else (layer.name, layer.type)),
                    f"{_KINDS[measure.kind]} {measure.name}",
                    agreement if measure.agrees else "DIFFERS",
                    format_shape(measure.shape),
                    error_text(measure.own_error),
                    error_text(measure.end_to_end_error),
                )
            )
    columns = ("Layer", "Type", "Array", "Result", "Shape", "Own error", "End to end")
    return Table(columns, rows, text_columns=4, statuses=statuses)


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    first = comparison.first_divergence
    return {
        "passed": first is None,
        "first_divergence": first and first.name,
        "net": comparison.net,
        "against": comparison.against,
        "tolerance": comparison.tolerance,
        **{key: _finite(comparison.worst(aspect)) for aspect, key in _JSON_KEYS.items()},
        "layers": [
            {
                "name": layer.name,
                "type": layer.type,
                "verdict": layer.verdict,
                "problem": layer.problem,
                "arrays": [{key: _finite(value) for key, value in vars(m).items()} for m in layer.measures],
            }
            for layer in comparison.layers
        ],
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is the error where only one side has a NaN."""
    return sys.float_info.max if value == math.inf else value
