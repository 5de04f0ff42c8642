"""The parts of an image that each test method shows to a net."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from caffe_repro.data import images
from caffe_repro.data.images import BadImageError, Image
from caffe_repro.evaluate.model import Model
from caffe_repro.proto.schema import format_shape

Method = Literal["center", "dense", "multi-crop"]
Scale = int | Literal["warped", "stored"]  # a shorter side; the net's own size; or no resizing

GRID = 5


class View(NamedTuple):
    pixels: Image
    offset: tuple[int, int]
    is_flipped: bool


@dataclass(frozen=True)
class Pass:
    """One model, method and scale. The mean over its views, times `weight`, is added to result number `target`."""

    model: Model
    method: Method
    scale: Scale
    target: int = 0
    weight: float = 1.0

    def __post_init__(self) -> None:
        model = self.model
        if isinstance(self.scale, int) and self.scale < max(model.input_shape[1:]):
            raise model.error(f"scale {self.scale} is smaller than its input, {format_shape(model.input_shape[1:])}")
        if model.transform.mean_image is not None and (isinstance(self.scale, int) or self.method == "dense"):
            raise model.error(
                "its mean image fits only one size, which rules out scales and dense evaluation",
                hint="give the mean as a pixel: --mean B,G,R",
            )

    def size_of(self, image: Image) -> tuple[int, ...]:
        if isinstance(self.scale, int):
            return images.size_at_short_side(image.shape[0], image.shape[1], self.scale)
        return self.model.warp_size if self.scale == "warped" else image.shape[:2]

    def views(self, resized: Image) -> list[View]:
        _, height, width = self.model.input_shape
        spare_rows, spare_columns = resized.shape[0] - height, resized.shape[1] - width
        if min(spare_rows, spare_columns) < 0 or resized.shape[2] != self.model.input_shape[0]:
            needed = format_shape(self.model.input_shape)
            raise BadImageError(f"the image is {images.describe_size(resized)}, but the net takes {needed}")
        self.model.transform.check(resized.shape)
        if self.method == "dense":
            return [View(resized, (0, 0), flipped) for flipped in (False, True)]
        if self.method == "center":
            places = [(spare_rows // 2, spare_columns // 2, False)]
        else:
            places = [(t, left, f) for t in grid(spare_rows) for left in grid(spare_columns) for f in (False, True)]
        return [View(resized[t : t + height, left : left + width], (t, left), f) for t, left, f in places]


def grid(spare: int) -> list[int]:
    """Evenly spaced from edge to edge, rounded down."""
    return [spare * step // (GRID - 1) for step in range(GRID)]
