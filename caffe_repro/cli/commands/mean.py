import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options

log = logging.getLogger(__name__)


def mean(
    data: Annotated[Path, typer.Argument(metavar="LMDB", help="A database, a class-per-folder tree or a list file.")],
    out: Annotated[Path | None, typer.Argument(help="The mean image to write; records must be of one size.")] = None,
    root: options.ListRoot = None,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Compute the mean image, the mean pixel and the principal components of colour.

    Example: caffe-repro mean data/train_lmdb mean.binaryproto
    """
    from caffe_repro.data.opening import open_records
    from caffe_repro.data.statistics import measure
    from caffe_repro.proto.blobs import write_mean_file
    from caffe_repro.reports.color_statistics import color_report

    console.check_writable(out, html)
    statistics = measure(open_records(data, root), with_image=out is not None, track=console.track)
    if out and statistics.mean_image is not None:
        write_mean_file(out, statistics.mean_image)
        log.info("Wrote %s", out)
    console.report(*color_report(data, statistics), json, markdown, html)
