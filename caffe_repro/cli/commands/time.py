import logging
from typing import Annotated

import typer

from caffe_repro.cli import caffe_tool, options

log = logging.getLogger(__name__)

Command = caffe_tool.GflagsCommand


def time(
    ctx: typer.Context,
    model: caffe_tool.Model,
    iterations: Annotated[int, typer.Option(min=1, help="The number of batches.")] = 50,
    gpu: caffe_tool.Gpu = None,
    phase: options.Phase = "TRAIN",
    level: options.Level = 0,
    stage: caffe_tool.Stage = None,
    log_dir: caffe_tool.LogDir = None,
    allow_python: options.AllowPython = False,
) -> None:
    """Time each layer as `caffe time` does, with its flags (one dash or two) and its log.

    Example: caffe-repro time -model vgg_d_deploy.prototxt -iterations 10 -gpu 0
    """
    from caffe_repro.fast.loading import load_net
    from caffe_repro.fast.world import joined_world
    from caffe_repro.workflows.caffe_time import benchmark

    caffe_tool.log_as_caffe(log_dir)
    stages = caffe_tool.comma_list(stage)
    with joined_world(caffe_tool.first_device(gpu)) as world:
        net = load_net(model, phase=phase, device=world.device, stages=stages, level=level, allow_python=allow_python)
        log.info("\n".join([f"Timing unfused layers in fp32 on {world.describe()}", *caffe_tool.ignored(ctx)]))
        benchmark(net, world, iterations)
