import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options
from caffe_repro.errors import counted

log = logging.getLogger(__name__)


def evaluate(
    files: Annotated[list[Path], typer.Argument(metavar="NET WEIGHTS...", help="Several pairs are an ensemble.")],
    data: Annotated[Path, typer.Option(help="An LMDB, a class-per-folder tree, a list file or an ILSVRC archive.")],
    method: options.Method = None,
    scales: Annotated[
        list[str] | None,
        typer.Option(metavar="Q,Q,...", help="Shorter sides; once, or once per net. By default the paper's single Q."),
    ] = None,
    scores: Annotated[
        Path | None,
        typer.Option(metavar="OUT.npy", help="Write the posteriors, one row per image in the data's order."),
    ] = None,
    root: options.ListRoot = None,
    labels: options.Labels = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    input_scale: options.InputScale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.CropsPerBatch = None,
    workers: options.Workers = None,
    allow_upscaling: options.AllowUpscaling = False,
    allow_python: options.AllowPython = False,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Measure top-1 and top-5 error, by the paper's protocol. Under torchrun the images are shared out.

    Example: caffe-repro evaluate vgg_d_deploy.prototxt vgg_d.caffemodel --data val --scales 256,384,512
    """
    from caffe_repro.cli import scoring
    from caffe_repro.data.opening import open_records
    from caffe_repro.evaluate import protocol
    from caffe_repro.evaluate.engine import Tuning
    from caffe_repro.reports.evaluation import evaluation_report

    chosen = scoring.preprocessing(preprocess, mean, input_scale)
    scale_lists = [scoring.scale_list(text) for text in scales or ()]
    console.check_writable(scores, html)
    records = open_records(data, root)
    with scoring.loaded(files, records, chosen, device, precision, allow_python, labels) as (models, world):
        passes = protocol.plan_passes(models, records, method, scale_lists)
        log.info("%s: %s", counted(len(records), "image"), protocol.describe(passes))
        result = protocol.evaluate(records, passes, world, Tuning(batch_size, workers, allow_upscaling), console.track)
    if world.is_leader:
        console.report(*evaluation_report(str(data), passes, result), json, markdown, html)
        if scores:
            scoring.save_array(scores, result.posteriors[0])
