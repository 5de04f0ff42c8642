"""How images are prepared for a net. It comes from the net's file or from the user, and is never guessed."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from caffe_repro.data.transform import Transform
from caffe_repro.errors import CaffeReproError
from caffe_repro.graph.ir import Graph, Node
from caffe_repro.net.recognition import is_released_vgg
from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin
from caffe_repro.vgg import paper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preprocessing:
    """The user's choice, for nets whose files do not settle it."""

    preset: Literal["vgg", "none"] | None = None
    mean: tuple[float, ...] | Path | None = None  # a pixel, or a mean file
    input_scale: float | None = None

    @property
    def is_given(self) -> bool:
        return (self.preset, self.mean, self.input_scale) != (None, None, None)


def transform_for(graph: Graph, source: Node, chosen: Preprocessing) -> Transform:
    if graph.header.HasField("preprocess"):
        if chosen.is_given:  # in an ensemble, they may be meant for another member
            log.warning("%s states its own preprocessing, so the options for it are not applied", graph.origin.path)
        return Transform.from_message(graph.header.preprocess, graph.origin.at("preprocess"))
    if source.type in ("Data", "ImageData"):
        options = schema.copy_of(source.definition.transform_param)
        if chosen.preset or chosen.mean is not None:
            options.ClearField("mean_file")  # it need not exist if it is replaced
        stated = Transform.from_message(options, source.origin.at("transform_param"))
        sizes = source.definition.image_data_param
        stated = replace(stated, warp=(sizes.new_height, sizes.new_width) if sizes.new_height else None)
    elif is_released_vgg(graph):  # those are the nets that were trained with jitter
        stated = Transform(mean_pixel=paper.MEAN_PIXEL, short_sides=range(paper.JITTER[0], paper.JITTER[1] + 1))
    elif chosen.is_given:
        stated = Transform()
    else:
        raise CaffeReproError(
            "this file does not say how images are to be prepared, and a guess could be silently wrong",
            graph.origin.path,
            hint="give --preprocess vgg (BGR, 0-255, minus the mean pixel) or --preprocess none (BGR, 0-255), "
            "or --mean and --input-scale",
        )
    return _overridden(stated, chosen)


def _overridden(transform: Transform, chosen: Preprocessing) -> Transform:
    if chosen.preset:
        mean_pixel = paper.MEAN_PIXEL if chosen.preset == "vgg" else ()
        transform = replace(transform, mean_pixel=mean_pixel, mean_image=None, scale=1.0)
    if isinstance(chosen.mean, Path):
        from_file = Transform.from_message(
            schema.TransformationParameter(mean_file=str(chosen.mean)), Origin(chosen.mean)
        )
        transform = replace(transform, mean_pixel=(), mean_image=from_file.mean_image)
    elif chosen.mean is not None:
        transform = replace(transform, mean_pixel=chosen.mean, mean_image=None)
    return transform if chosen.input_scale is None else replace(transform, scale=chosen.input_scale)
