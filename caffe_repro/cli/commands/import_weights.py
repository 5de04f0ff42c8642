import logging
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def import_weights(
    source: Annotated[str, typer.Argument(help="A name, such as vgg16 or timm/vgg16.tv_in1k, or a checkpoint file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace existing files.")] = False,
) -> None:
    """Convert a torchvision or timm VGG. The result takes raw BGR 0-255 pixels.

    Example: caffe-repro import-weights timm/vgg16.tv_in1k --out models
    """
    from caffe_repro.workflows import import_weights as importing

    for path in importing.import_weights(source, out, force):
        log.info("Wrote %s", path)
