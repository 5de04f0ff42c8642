from dataclasses import asdict
from typing import Annotated

import typer

from caffe_repro.cli import console, options
from caffe_repro.errors import CaffeReproError

verify = typer.Typer(no_args_is_help=True)


@verify.callback()
def _group() -> None:
    """Check nets against the paper or against Caffe.

    Example: caffe-repro verify paper
    """


@verify.command()
def paper(
    nets: Annotated[list[str] | None, typer.Argument(help="Net files or config names. By default A to E.")] = None,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Check nets against the paper's Tables 1 and 2, and its comparison of filter sizes.

    Example: caffe-repro verify paper vgg_d.prototxt --html paper.html
    """
    from caffe_repro.reports.paper_check import paper_document
    from caffe_repro.verify.paper import check_against_paper

    check = check_against_paper(nets or [])
    console.report(paper_document(check), {"passed": not check.problems, **asdict(check)}, json, markdown, html)
    if check.problems:
        raise CaffeReproError(check.problems[0])
