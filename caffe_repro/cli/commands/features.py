import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options

log = logging.getLogger(__name__)


def features(
    net: options.Net,
    weights: options.Weights,
    out: Annotated[Path, typer.Option(metavar="OUT.npy", help="Gets one row per image, in order.")],
    images: Annotated[list[Path] | None, typer.Argument(help="Image files, or folders of them.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="An LMDB, a folder tree or a list file, in place of images.")
    ] = None,
    blob: Annotated[str, typer.Option(help="Any blob. One that a ReLU changes in place is taken after it.")] = "fc7",
    descriptor: Annotated[
        bool,
        typer.Option(
            "--descriptor",
            help="The paper's descriptor: dense, averaged over positions, flips and scales (by default 256, 384 "
            "and 512), and L2-normalised. Otherwise, the blob for the centre crop.",
        ),
    ] = False,
    concatenate: Annotated[bool, typer.Option("--concatenate", help="Join the descriptor's scales.")] = False,
    scales: options.Scales = None,
    root: options.ListRoot = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    input_scale: options.InputScale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.CropsPerBatch = None,
    workers: options.Workers = None,
    allow_upscaling: options.AllowUpscaling = False,
    allow_python: options.AllowPython = False,
) -> None:
    """Write a blob's values for each image.

    Example: caffe-repro features vgg_d_deploy.prototxt vgg_d.caffemodel photos --descriptor --out fc7.npy
    """
    from caffe_repro.cli import scoring
    from caffe_repro.data.opening import open_records
    from caffe_repro.evaluate import protocol
    from caffe_repro.evaluate.descriptors import descriptors
    from caffe_repro.evaluate.engine import Tuning

    if bool(images) == bool(data):
        raise typer.BadParameter("give either images or --data")
    records = open_records(data, root) if data else scoring.loose_images(images or ())
    chosen, sides = scoring.preprocessing(preprocess, mean, input_scale), scoring.scale_list(scales) if scales else ()
    console.check_writable(out)
    with scoring.loaded([net, weights], records, chosen, device, precision, allow_python, blob=blob) as (
        (model,),
        world,
    ):
        tuning = Tuning(batch_size, workers, allow_upscaling)
        if descriptor or concatenate:
            rows = descriptors(records, model, world, tuning, sides, concatenate, console.track)
        else:
            passes = protocol.plan_passes([model], records, "center", [sides] if sides else [])
            log.info("Method: %s", protocol.describe(passes))
            (rows,), _ = protocol.score(records, passes, world, tuning, console.track)
    if world.is_leader:
        scoring.save_array(out, rows)
