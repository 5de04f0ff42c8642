import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import options
from caffe_repro.vgg.configs import ALL_CONFIGS, CONFIGS
from caffe_repro.vgg.generate import write_files
from caffe_repro.vgg.variant import Init, Variant

log = logging.getLogger(__name__)


def gen_prototxt(
    config: Annotated[str, typer.Option(metavar="A|A-LRN|B|C|D|E|all", help="Which net. D is VGG-16, E is VGG-19.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(),
    classes: Annotated[int, typer.Option(help="Outputs of the last layer.")] = Variant.classes,
    crop: Annotated[int, typer.Option(help="The side of the net's input.")] = Variant.crop,
    width: Annotated[float, typer.Option(help="Multiplies every hidden width.")] = Variant.width,
    scale: Annotated[
        str | None,
        typer.Option(
            metavar="S|MIN:MAX",
            help="The shorter side of training images, or a range to draw it from. By default 256 for a 224 crop.",
        ),
    ] = None,
    init: Annotated[Init | None, typer.Option(help="By default gaussian for A and A-LRN, else glorot.")] = None,
    batch_size: Annotated[int, typer.Option(help="Images per update, over all GPUs.")] = Variant.batch_size,
    train_data: Annotated[str, typer.Option(metavar="PATH", help="The training set.")] = Variant.train_data,
    val_data: Annotated[str, typer.Option(metavar="PATH", help="The validation set.")] = Variant.val_data,
    mirror: Annotated[bool, typer.Option(help="Flip training images at random.")] = Variant.mirror,
    force: Annotated[bool, typer.Option("--force", help="Replace files that have other content.")] = False,
) -> None:
    """Write a VGG net's training, deploy and solver files.

    Example: gen-prototxt --config E --classes 10 --crop 128 --scale 144
    """
    sides = options.integers(scale, ":", range(1, 3), "--scale", "S or MIN:MAX") if scale else None
    scales = (sides[0], sides[-1]) if sides else None
    spelt = {name.lower(): name for name in ALL_CONFIGS}.get(config.lower().replace("_", "-"), config)
    variants = [
        Variant(name, classes, crop, width, scales, init, batch_size, train_data, val_data, mirror)
        for name in (CONFIGS if config.lower() == "all" else [spelt])
    ]
    for path in write_files(variants, out, force):
        log.info("Wrote %s", path)
