"""What evaluate, classify and features share."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import typer

from caffe_repro.cli import options
from caffe_repro.data.image_files import Entry, ImageFiles, is_image_name
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.evaluate.model import Model, load_model
from caffe_repro.evaluate.preprocessing import Preprocessing
from caffe_repro.fast.precision import choose_precision
from caffe_repro.fast.world import World, joined_world
from caffe_repro.files import read_text, write_array
from caffe_repro.layers.python_layer import python_layers_allowed
from caffe_repro.proto.blobs import Floats

log = logging.getLogger(__name__)


def preprocessing(preset: Literal["vgg", "none"] | None, mean: str | None, input_scale: float | None) -> Preprocessing:
    try:
        return Preprocessing(preset, None if mean is None else tuple(map(float, mean.split(","))), input_scale)
    except ValueError:
        return Preprocessing(preset, Path(mean or ""), input_scale)


def scale_list(text: str) -> tuple[int, ...]:
    return options.integers(text, ",", range(1, 100), "--scales", "256,384,512")


@contextmanager
def loaded(
    files: Sequence[Path],
    records: Records,
    chosen: Preprocessing,
    device: str | None,
    precision: str | None,
    allow_python: bool,
    labels: Path | None = None,
    blob: str | None = None,
) -> Iterator[tuple[list[Model], World]]:
    """`files` alternate between nets and their weights."""
    if len(files) % 2:
        raise typer.BadParameter("give each net with its weights: NET WEIGHTS [NET WEIGHTS ...]")
    with joined_world(device) as world, python_layers_allowed(allow_python):
        arithmetic = choose_precision(precision or "fp32", world.device)
        log.info("Running in %s on %s", arithmetic, world.describe())
        pairs = zip(files[::2], files[1::2], strict=True)
        models = [load_model(net, weights, world.device, arithmetic, chosen, blob, records) for net, weights in pairs]
        if labels:
            for model in models:
                model.net.class_names = _class_names(labels, model.output_shape[0])
        yield models, world


def _class_names(path: Path, classes: int) -> tuple[str, ...]:
    names = tuple(line.strip() for line in read_text(path).split("\n") if line.strip())
    if not 0 < len(names) <= classes:
        problem = f"it has {counted(len(names), 'name')}, one per line, but the net has {counted(classes, 'class')}"
        raise CaffeReproError(problem, path)
    return names


def loose_images(paths: Sequence[Path]) -> ImageFiles:
    """Image files in the order given. A folder stands for the images under it, sorted."""
    names = []
    for path in paths:
        found = (
            [str(inner) for inner in sorted(path.rglob("*")) if is_image_name(inner.name)]
            if path.is_dir()
            else [str(path)]
        )
        if not found or not path.exists():
            raise CaffeReproError("holds no images" if path.exists() else "not found", path)
        names += found
    return ImageFiles(Path(), Path(), [Entry(name, 0) for name in names])


def save_array(path: Path, array: Floats) -> None:
    write_array(path, array)
    log.info("Wrote %s, of shape %s", path, array.shape)
