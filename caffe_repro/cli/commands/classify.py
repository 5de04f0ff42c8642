import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options

log = logging.getLogger(__name__)


def classify(
    net: options.Net,
    weights: options.Weights,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    method: options.Method = None,
    scales: options.Scales = None,
    score_map: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.png",
            help="Draw the top class's dense score map, at the largest scale. Several images get numbered files.",
        ),
    ] = None,
    labels: options.Labels = None,
    preprocess: options.Preprocess = None,
    mean: options.Mean = None,
    input_scale: options.InputScale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    allow_python: options.AllowPython = False,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Name the most likely classes of images.

    Example: caffe-repro classify vgg_d_deploy.prototxt vgg_d.caffemodel cat.jpg
    """
    from caffe_repro.cli import scoring
    from caffe_repro.evaluate import protocol
    from caffe_repro.evaluate.engine import Tuning
    from caffe_repro.evaluate.score_map import write_score_map
    from caffe_repro.reports.evaluation import classification_report

    console.check_writable(score_map, html)
    records = scoring.loose_images(images)
    chosen = scoring.preprocessing(preprocess, mean, input_scale)
    with scoring.loaded([net, weights], records, chosen, device, precision, allow_python, labels) as ((model,), world):
        passes = protocol.plan_passes([model], records, method, [scoring.scale_list(scales)] if scales else [])
        log.info("Method: %s", protocol.describe(passes))
        (posteriors,), _ = protocol.score(records, passes, world, Tuning(), console.track)
    if score_map:
        for index, row in enumerate(posteriors):
            path = score_map.with_stem(f"{score_map.stem}_{index + 1}") if len(records) > 1 else score_map
            write_score_map(path, passes, records, index, int(row.argmax()))
            log.info("Wrote %s", path)
    names = [records.name(index) for index in range(len(records))]
    console.report(*classification_report(names, posteriors, model.net.class_names, top), json, markdown, html)
