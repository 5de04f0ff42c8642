"""The paper's test protocol: which passes a method, a set of scales and an ensemble mean, and their result."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_repro.data.database import Database
from caffe_repro.data.image_feed import check_scale
from caffe_repro.data.imagenet import imagenet_class_names, is_synset
from caffe_repro.data.records import LabelMap, Records, class_identity
from caffe_repro.errors import CaffeReproError, counted, some_of
from caffe_repro.evaluate.engine import Tuning, run_passes
from caffe_repro.evaluate.model import Model
from caffe_repro.evaluate.views import Method, Pass, Scale
from caffe_repro.fast.world import World
from caffe_repro.progress import Tracker, untracked
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import format_shape
from caffe_repro.vgg import paper
from caffe_repro.vgg.results import Protocol

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    posteriors: list[Floats]  # for each target, one row per image in the data's order
    labels: NDArray[np.int64]


def methods_of(protocol: Protocol) -> tuple[Method, ...]:
    return ("dense", "multi-crop") if protocol == "both" else (protocol,)


def plan_passes(
    models: Sequence[Model], records: Records, protocol: Protocol | None = None, scales: Sequence[Sequence[int]] = ()
) -> list[Pass]:
    """Members weigh the same, and so do a member's methods and its scales. `scales` has one list, or one per model."""
    if len(scales) not in (0, 1, len(models)):
        raise CaffeReproError(
            f"--scales is given {len(scales)} times for {counted(len(models), 'net')}",
            hint="give it once, or once per net",
        )
    passes = []
    for index, model in enumerate(models):
        methods = methods_of(protocol or ("dense" if model.is_vgg and model.transform.mean_image is None else "center"))
        own: Sequence[Scale] = scales[index % len(scales)] if scales else [_default_scale(model, records, methods)]
        weight = 1 / (len(models) * len(methods) * len(own))
        passes += [Pass(model, method, scale, weight=weight) for method in methods for scale in own]
    return passes


def _default_scale(model: Model, records: Records, methods: tuple[Method, ...]) -> Scale:
    as_in_caffe = model.reads_database and isinstance(records, Database) and not model.transform.short_sides
    return "stored" if as_in_caffe and methods == ("center",) else model.default_scale or "warped"


def describe(passes: Sequence[Pass]) -> str:
    """Such as "dense at Q = 256, 384"."""
    scales = list(dict.fromkeys(each.scale for each in passes))
    methods = " and ".join(dict.fromkeys(each.method for each in passes))
    if scales == ["warped"]:
        return f"{methods}, warped to {format_shape(passes[0].model.warp_size)}"
    return (
        f"{methods}, at the stored size" if scales == ["stored"] else f"{methods} at Q = {', '.join(map(str, scales))}"
    )


def score(
    records: Records, passes: Sequence[Pass], world: World, tuning: Tuning, track: Tracker = untracked
) -> tuple[list[Floats], list[int]]:
    """`run_passes`, as arrays that are known to be finite."""
    largest = max(each.scale if isinstance(each.scale, int) else 0 for each in passes)
    check_scale(records, largest, tuning.allow_upscaling)
    results, labels = run_passes(records, passes, world, tuning, track)
    for result in results:
        if len(bad := (~result.isfinite()).reshape(len(result), -1).any(1).nonzero()):
            raise CaffeReproError(
                "the net's output is not finite", records.where(int(bad[0])), "its weights may have diverged"
            )
    return [result.numpy() for result in results], labels


def evaluate(
    records: Records,
    passes: Sequence[Pass],
    world: World,
    tuning: Tuning = Tuning(),  # noqa: B008 - it is frozen
    track: Tracker = untracked,
) -> Evaluation:
    to_class = label_map(records, list(dict.fromkeys(each.model for each in passes)))
    for index in records.spread(100):
        to_class(index, records.label(index))  # a fault in the labels should not wait for the end
    posteriors, stored = score(records, passes, world, tuning, track)
    return Evaluation(posteriors, np.array([to_class(index, label) for index, label in enumerate(stored)]))


def shared_class_names(models: Sequence[Model]) -> tuple[str, ...]:
    """Members of an ensemble must mean the same by each output."""
    named = [model for model in models if model.net.class_names]
    for model in models:
        if model.output_shape[0] != models[0].output_shape[0]:
            raise model.error(
                f"it has {model.output_shape[0]} classes, but the first net has {models[0].output_shape[0]}"
            )
    for model in named:
        if list(map(class_identity, model.net.class_names)) != list(map(class_identity, named[0].net.class_names)):
            raise model.error(f"its classes ({some_of(model.net.class_names)}) are not those of the other nets")
    return named[0].net.class_names if named else ()


def label_map(records: Records, models: Sequence[Model]) -> LabelMap:
    names, classes = shared_class_names(models), models[0].output_shape[0]
    # Folders are numbered by their order, which is the model's only if they are all there.
    if not names and 0 < len(records.class_names) < classes:
        if classes != paper.CLASSES or not all(map(is_synset, records.class_names)):
            raise CaffeReproError(
                f"the model does not say which of its {classes} classes these {len(records.class_names)} are",
                records.path,
                hint="give --labels FILE, with the model's class names, one per line",
            )
        log.info("The model has no class names; taking its %d outputs to be ImageNet's classes", classes)
        names = imagenet_class_names()
    return LabelMap(records, classes, names)
