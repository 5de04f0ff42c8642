"""One of the paper's nets, with the settings that a user may change."""

import math
from dataclasses import dataclass
from typing import Literal

from caffe_repro.errors import CaffeReproError
from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import ALL_CONFIGS, file_stem

Init = Literal["gaussian", "glorot"]

_LARGEST_TEST_BATCH = 50
_SMALLEST_CROP = 17  # five poolings that round up leave nothing of less


@dataclass(frozen=True)
class Variant:
    config: str
    classes: int = paper.CLASSES
    crop: int = paper.CROP
    width: float = 1.0  # multiplies every hidden width
    scale: tuple[int, int] | None = None  # the range of S; by default, to the crop as 256 is to 224
    init: Init | None = None  # by default the paper's for A, and Glorot's for nets too deep for it
    batch_size: int = paper.BATCH
    train_data: str = "data/train_lmdb"
    val_data: str = "data/val_lmdb"
    mirror: bool = True
    train_convolutions: bool = True

    def __post_init__(self) -> None:
        smallest, largest = self.scale_range
        for is_valid, problem in (
            (self.config in ALL_CONFIGS, f'unknown config "{self.config}"; choose from {", ".join(ALL_CONFIGS)}'),
            (self.classes >= 2, "there must be at least 2 classes"),
            (self.crop >= _SMALLEST_CROP, f"the crop must be at least {_SMALLEST_CROP}, to survive five poolings"),
            (0 < self.width < math.inf, "the width must be a positive number"),
            (self.batch_size >= 1, "the batch size must be at least 1"),
            (smallest <= largest, f"the scale range {smallest}:{largest} runs backwards"),
            (smallest >= self.crop, f"scale {smallest} is smaller than the crop, {self.crop}"),
        ):
            if not is_valid:
                raise CaffeReproError(problem)

    @property
    def stem(self) -> str:
        return file_stem(self.config)

    @property
    def scale_range(self) -> tuple[int, int]:
        side = paper.scaled(paper.SCALE, self.crop)
        return self.scale or (side, side)

    @property
    def test_scale(self) -> int:
        return sum(self.scale_range) // 2

    @property
    def test_batch_size(self) -> int:
        return min(self.batch_size, _LARGEST_TEST_BATCH)

    @property
    def chosen_init(self) -> Init:
        return self.init or ("gaussian" if self.config in ("A", "A-LRN") else "glorot")

    def widened(self, width: int) -> int:
        return max(1, round(width * self.width))
