from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options


def inspect(
    file: Annotated[Path, typer.Argument(help="A net, solver, caffemodel, solverstate, mean file or LMDB.")],
    phase: options.Phase = "TEST",
    stages: options.Stages = None,
    level: options.Level = 0,
    fusion: Annotated[bool, typer.Option("--fusion", help="Also list the layers that run as one step.")] = False,
    allow_python: options.AllowPython = False,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Describe a file. For a net: shapes, parameters, multiply-accumulates and receptive fields.

    Example: caffe-repro inspect vgg_d_deploy.prototxt
    """
    from caffe_repro.layers.python_layer import python_layers_allowed
    from caffe_repro.reports.inspection import inspect_file

    with python_layers_allowed(allow_python):
        data, document = inspect_file(file, phase, stages or (), level, fusion)
    console.report(document, data, json, markdown, html)
