import logging
from dataclasses import asdict
from pathlib import Path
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


@verify.command()
def layers(
    net: Annotated[Path | None, typer.Argument(metavar="NET", help="A prototxt.")] = None,
    weights: Annotated[
        Path | None, typer.Argument(metavar="WEIGHTS", help="By default both sides get the same random weights.")
    ] = None,
    against: Annotated[
        str, typer.Option(metavar="caffe|torchvision|DUMP.npz", help="CAFFE_PYTHON names a Python that has pycaffe.")
    ] = "caffe",
    write_script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only write the script that makes a dump where Caffe runs.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Arrays named after the net's inputs. Others are random.")
    ] = None,
    input_shapes: options.InputShapes = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Replaces the first axis of random inputs.")] = None,
    phase: options.Phase = "TEST",
    stages: options.Stages = None,
    level: options.Level = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For random inputs, weights and top diffs.")] = 0,
    gradients: Annotated[bool, typer.Option(help="Whether to compare the backward pass too.")] = True,
    tolerance: Annotated[float, typer.Option(min=0, help="For a layer's own error, of a blob's largest value.")] = 1e-4,
    device: Annotated[str, typer.Option(help="Where our side runs: cpu, cuda or cuda:N.")] = "cpu",
    allow_python: options.AllowPython = False,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Compare every blob and gradient with another implementation, and name the first layer that diverges.

    Example: caffe-repro verify layers vgg_d_deploy.prototxt --against caffe --batch-size 1 --html layers.html
    """
    if write_script:
        from caffe_repro.files import read_text, write_text
        from caffe_repro.verify.dump import DUMP_SCRIPT

        write_text(write_script, read_text(DUMP_SCRIPT))
        logging.getLogger(__name__).info(
            "Wrote %s. Where Caffe runs: python %s --help", write_script, write_script.name
        )
        return
    if net is None:
        raise typer.BadParameter("give a prototxt, or --write-script", param_hint="NET")
    given_shapes = options.named_shapes(input_shapes)
    console.check_writable(html)

    from caffe_repro.layers.python_layer import python_layers_allowed
    from caffe_repro.reports.layer_check import comparison_data, comparison_document, divergence_text
    from caffe_repro.verify.layers import Trial, read_inputs, verify_layers

    arrays = read_inputs(inputs) if inputs else {}
    trial = Trial(phase, tuple(stages or ()), level, arrays, given_shapes, batch_size, seed, gradients)
    with python_layers_allowed(allow_python):
        comparison = verify_layers(net, weights, against, trial, tolerance, device, console.track)
    console.report(comparison_document(comparison), comparison_data(comparison), json, markdown, html)
    if comparison.first_divergence:
        raise CaffeReproError(divergence_text(comparison.first_divergence), net)
