"""The report of `mean`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from caffe_repro.data.statistics import ColorStatistics
from caffe_repro.reports.document import Document, Facts, Table


def color_report(source: Path, statistics: ColorStatistics) -> tuple[Document, dict[str, Any]]:
    # AlexNet's shift is in terms of eigenvalues for 0-1 pixels; times 255, it applies to 0-255 pixels.
    for_color_shift = statistics.eigenvalues / 255
    rows = [
        (number, f"{variance:.2f}", f"{value:.4f}", _listed(vector, 4))
        for number, (variance, value, vector) in enumerate(
            zip(statistics.eigenvalues, for_color_shift, statistics.eigenvectors, strict=True), start=1
        )
    ]
    order = " (BGR)" if len(statistics.mean_pixel) == 3 else ""
    blocks = (
        Facts({"Records": statistics.records, f"Mean pixel{order}": _listed(statistics.mean_pixel, 3)}),
        Table(("Component", "Variance", "Eigenvalue for color_shift", f"Eigenvector{order}"), rows),
    )
    data = {
        "records": statistics.records,
        "mean_pixel": statistics.mean_pixel.tolist(),
        "eigenvalues": statistics.eigenvalues.tolist(),
        "color_shift_eigenvalues": for_color_shift.tolist(),
        "eigenvectors": statistics.eigenvectors.tolist(),
    }
    return Document(f"Colour statistics of {source.name}", blocks), data


def _listed(values: Iterable[float], decimals: int) -> str:
    return ", ".join(f"{value:.{decimals}f}" for value in values)
