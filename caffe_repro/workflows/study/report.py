"""Our numbers beside the paper's, from whatever the study's folder holds so far."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_repro.evaluate.error_rates import ErrorRate, misses
from caffe_repro.reports.document import Block, Cell, Document, Facts, Heading, Paragraph, Status, Table
from caffe_repro.vgg import paper
from caffe_repro.vgg.results import ROWS, TABLE_7, TITLES, Row
from caffe_repro.workflows.study.claims import CLAIMS, Finding, judge
from caffe_repro.workflows.study.design import Design, Study

Misses = dict[int, NDArray[np.bool_]]  # by k

_STATUS: dict[str, Status] = {"held": "good", "did not hold": "bad", "not run": "muted"}
_SMALL_CROPS = (
    "A small crop handicaps dense evaluation. Its positions stay 32 pixels apart, and the last one may lie mostly "
    "outside the image."
)


def study_report(study: Study) -> tuple[Document, dict[str, Any]]:
    design = study.design
    results = {row: found for row in ROWS if (found := _misses(study, row))}
    findings = [judge(claim, {row: found[1] for row, found in results.items()}) for claim in CLAIMS]
    images = next((len(found[1]) for found in results.values()), 0)
    settings: dict[str, Cell] = {
        "Classes": design.classes,
        "Validation images": images,
        "Width": f"{design.width:g} x the paper's",
        "Crop": design.crop,
        "Batch": design.batch_size,
        "Iterations, at most": f"{design.max_iter:,}; {design.fine_tune_iter:,} to fine-tune",
        "Initialisation": design.init,
    }
    blocks: list[Block] = [_caveat(design, images), Facts(settings), Heading("The paper's claims"), _claims(findings)]
    blocks.append(
        Paragraph(
            "A gain is in points of top-1 accuracy, on the same images for both sides, with its 95% interval. "
            "That covers the choice of images, not of the seed: each net was trained once. "
            "A gain that is positive but within its interval is inconclusive."
        )
    )
    if design.crop < paper.CROP:
        blocks.append(Paragraph(_SMALL_CROPS))
    for table, title in TITLES.items():
        blocks += [Heading(title), _table(design, [row for row in ROWS if row.table == table], results)]
    context = [(name, *map(_figure, errors)) for name, errors in TABLE_7.items()]
    blocks += [
        Paragraph("The paper gives only the gap for these two nets: 7% in top-1 error."),
        Heading("Table 7: ImageNet results of the time, as the paper reports them"),
        Table(("Method", "Top-1 val", "Top-5 val", "Top-5 test"), context),
    ]
    data = {
        "design": asdict(design),
        "is_paper_setup": _is_paper_setup(design, images),
        "rows": [_row_data(design, row, results.get(row)) for row in ROWS],
        "claims": [{"claim": f.claim.text, "verdict": f.verdict, "gain": f.gain, "margin": f.margin} for f in findings],
    }
    return Document("The VGG study", blocks), data


def _misses(study: Study, row: Row) -> Misses | None:
    files = [study.scores_file(scoring) for scoring in study.design.scorings(row)]
    if not all(file.exists() for file in files):
        return None
    posteriors = np.load(files[0])
    for file in files[1:]:  # the members of an ensemble have as many scales each, so a plain sum weighs them equally
        posteriors += np.load(file)
    return {k: misses(posteriors, np.load(study.labels_file), k) for k in (1, 5)}


def _is_paper_setup(design: Design, images: int) -> bool:
    unscaled = Design(design.train_data, design.val_data, paper.CLASSES, init=design.init, seed=design.seed)
    return design == unscaled and images == paper.VALIDATION_IMAGES


def _caveat(design: Design, images: int) -> Paragraph:
    if _is_paper_setup(design, images):
        return Paragraph(
            "Errors are in percent. The nets, the recipe and the size of the validation set are the paper's."
        )
    return Paragraph(
        "These figures are not ImageNet's. This study is scaled down or uses other data, so its errors (in percent) "
        "cannot be compared with the paper's; only the differences between its own rows mean anything.",
        "bad",
    )


def _claims(findings: list[Finding]) -> Table:
    rows = [
        (
            finding.claim.text,
            finding.verdict,
            finding.claim.comparison,
            None if finding.gain is None else f"{100 * finding.gain:+.1f} ± {100 * (finding.margin or 0):.1f}",
        )
        for finding in findings
    ]
    statuses = {index: _STATUS[f.verdict] for index, f in enumerate(findings) if f.verdict in _STATUS}
    return Table(("Claim", "Verdict", "Comparison", "Gain"), rows, text_columns=3, statuses=statuses)


def _table(design: Design, rows: list[Row], results: dict[Row, Misses]) -> Table:
    cells = []
    for row in rows:
        ours = [_with_interval(results[row][k]) if row in results else "not run" for k in (1, 5)]
        cells.append((_nets(row), _scales(design, row), row.protocol, *ours, _figure(row.top_1), _figure(row.top_5)))
    statuses: dict[int, Status] = {index: "muted" for index, row in enumerate(rows) if row not in results}
    columns = ("Net (the paper's S)", "Q", "Method", "Top-1", "Top-5", "Paper top-1", "Paper top-5")
    return Table(columns, cells, text_columns=3, statuses=statuses)


def _nets(row: Row) -> str:
    return row.members[0].label if len(row.members) == 1 else f"{len(row.members)} nets"


def _scales(design: Design, row: Row) -> str:
    lists = {", ".join(map(str, design.scales(member, row))) for member in row.members}
    return lists.pop() if len(lists) == 1 else "each net's own"


def _with_interval(missed: NDArray[np.bool_]) -> str:
    error = ErrorRate(int(missed.sum()), len(missed))
    low, high = error.interval
    return f"{100 * error.rate:.1f} ± {50 * (high - low):.1f}"


def _figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.1f}"


def _row_data(design: Design, row: Row, found: Misses | None) -> dict[str, Any]:
    return {
        "table": row.table,
        "nets": {member.name: design.scales(member, row) for member in row.members},
        "method": row.protocol,
        "was_run": found is not None,
        **{f"top{k}_error": float(found[k].mean()) if found else None for k in (1, 5)},
        **{f"paper_top{k}_error": error and round(error / 100, 3) for k, error in ((1, row.top_1), (5, row.top_5))},
    }
