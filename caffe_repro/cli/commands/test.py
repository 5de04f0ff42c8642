# ruff: noqa: PT028 - the command is named test, but is not one
import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import caffe_tool, options

log = logging.getLogger(__name__)

Command = caffe_tool.GflagsCommand

_CAFFES_ITERATIONS = 50


def test(
    ctx: typer.Context,
    model: caffe_tool.Model,
    weights: Annotated[Path, typer.Option(metavar="FILE", help="A caffemodel that fills every layer.")],
    iterations: Annotated[int | None, typer.Option(min=1, help="The number of batches; 50 by default.")] = None,
    gpu: caffe_tool.Gpu = None,
    level: options.Level = 0,
    stage: caffe_tool.Stage = None,
    log_dir: caffe_tool.LogDir = None,
    each_once: Annotated[bool, typer.Option("--each-once", help="Score each record exactly once.")] = False,
    precision: options.Precision = None,
    allow_python: options.AllowPython = False,
) -> None:
    """Score a net on its own data as `caffe test` does, with its flags (one dash or two) and its log.

    Example: caffe-repro test -model train_val.prototxt -weights run_iter_1000.caffemodel -each-once
    """
    from caffe_repro.fast.world import joined_world
    from caffe_repro.layers.python_layer import python_layers_allowed
    from caffe_repro.workflows.caffe_test import load_scored_net, score

    if each_once and iterations:
        raise typer.BadParameter("give -iterations or -each-once, not both")
    caffe_tool.log_as_caffe(log_dir)
    with joined_world(caffe_tool.first_device(gpu)) as world:
        with python_layers_allowed(allow_python):
            net = load_scored_net(model, weights, caffe_tool.comma_list(stage), level, world, precision or "fp32")
        log.info("\n".join([f"Scoring in {net.precision} on {world.describe()}", *caffe_tool.ignored(ctx)]))
        score(net, world, None if each_once else iterations or _CAFFES_ITERATIONS)
