import logging
from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import console, options
from caffe_repro.errors import counted

log = logging.getLogger(__name__)


def make_lmdb(
    source: Annotated[Path, typer.Argument(help="A class-per-folder tree, a list file or an ILSVRC-2012 archive.")],
    out: Annotated[Path, typer.Argument(help="The database to create.")],
    root: options.ListRoot = None,
    devkit: Annotated[
        Path | None, typer.Option(help="ILSVRC's devkit, if it is not beside the validation archive.")
    ] = None,
    resize_short: Annotated[
        int | None, typer.Option(min=1, metavar="S", help="Resize the shorter side to S, keeping the aspect ratio.")
    ] = None,
    resize: Annotated[str | None, typer.Option(metavar="HxW", help="Warp to this size, as Caffe does.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Store pixels, not image files.")] = False,
    gray: Annotated[bool, typer.Option("--gray", help="Store one channel.")] = False,
    shuffle: Annotated[bool, typer.Option(help="Shuffle the records.")] = True,
    seed: Annotated[int, typer.Option(help="For the shuffle.")] = 0,
    check_size: Annotated[bool, typer.Option("--check-size", help="Refuse images that differ in size.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out images that cannot be read.")] = False,
    workers: options.Workers = None,
) -> None:
    """Make an LMDB that Caffe can read. It holds the files' own bytes unless told otherwise.

    Example: caffe-repro make-lmdb photos/train data/train_lmdb
    """
    from caffe_repro.data import conversion
    from caffe_repro.data.opening import open_image_files

    if resize and resize_short:
        raise typer.BadParameter("give --resize or --resize-short, not both")
    sides = options.integers(resize, "x", range(2, 3), "--resize", "HxW") if resize else None
    size = (sides[0], sides[1]) if sides else None
    how = conversion.Conversion(resize_short, size, raw, gray, shuffle, seed, check_size, skip_bad, workers)
    files = open_image_files(source, root, devkit)
    count = conversion.make_lmdb(files, out, how, console.track)
    classes = f" in {counted(len(files.class_names), 'class')}" if files.class_names else ""
    log.info("Wrote %s%s to %s", counted(count, "record"), classes, out)
