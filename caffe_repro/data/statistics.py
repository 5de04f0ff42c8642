"""The mean image, the mean pixel and the principal components of colour."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from caffe_repro.data import images
from caffe_repro.data.images import Color, Image
from caffe_repro.data.parallel import ordered_map
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError
from caffe_repro.progress import Tracker, untracked

Doubles = NDArray[np.float64]

_RECORDS_PER_TASK = 128
_MOST_COLOR_CHANNELS = 4


@dataclass(frozen=True)
class ColorStatistics:
    """In the data's own units and channel order: BGR, 0-255."""

    records: int
    mean_image: NDArray[np.float32] | None  # CHW
    mean_pixel: Doubles
    eigenvalues: Doubles  # of the covariance of pixel values, largest first
    eigenvectors: Doubles  # one per row


@dataclass
class _Sums:
    """In double precision: Caffe's float32 sums drift on large sets."""

    pixels: int
    values: Doubles
    products: Doubles
    image: Doubles | None

    def add(self, other: "_Sums") -> None:
        self.pixels += other.pixels
        self.values += other.values
        self.products += other.products
        if self.image is not None and other.image is not None:
            self.image += other.image


def measure(records: Records, with_image: bool = True, track: Tracker = untracked) -> ColorStatistics:
    """The mean image needs records of one size; the rest does not."""
    color = records.prevailing_color()
    first, _ = records.read(0, color)
    tasks = [
        range(len(records))[start : start + _RECORDS_PER_TASK] for start in range(0, len(records), _RECORDS_PER_TASK)
    ]
    sum_over = partial(_sum_over, records, color, first, with_image)
    total = sum_over(range(0))
    for sums in track(ordered_map(sum_over, tasks, chunk=1), len(tasks), "Averaging"):
        total.add(sums)

    mean_pixel = total.values / total.pixels
    mean_color = mean_pixel[: len(total.products)]
    eigenvalues, eigenvectors = np.linalg.eigh(total.products / total.pixels - np.outer(mean_color, mean_color))
    mean_image = None if total.image is None else (total.image / len(records)).astype(np.float32)
    return ColorStatistics(len(records), mean_image, mean_pixel, eigenvalues[::-1], eigenvectors.T[::-1])


def _sum_over(records: Records, color: Color, first: Image, with_image: bool, indices: range) -> _Sums:
    channels = first.shape[2]
    colors = channels if channels <= _MOST_COLOR_CHANNELS else 0  # feature vectors have no colour
    sums = _Sums(0, np.zeros(channels), np.zeros((colors, colors)), None)
    # One task's sum of bytes is exact in float32, which is twice as fast.
    exact: type[np.floating] = np.float32 if first.dtype == np.uint8 else np.float64
    image_sum = np.zeros((channels, *first.shape[:2]), exact)
    for index in indices:
        image, _ = records.read(index, color)
        if image.shape[2] != channels or (with_image and image.shape != first.shape):
            raise CaffeReproError(
                f"it is {images.describe_size(image)}, but the first record is {images.describe_size(first)}",
                records.where(index),
                hint="a mean image needs one size (make-lmdb --resize HxW); leave out the output file "
                "to get just the mean pixel and the colour components",
            )
        planes = image.transpose(2, 0, 1).astype(exact, order="C")
        rows = planes.reshape(channels, -1)
        sums.pixels += rows.shape[1]
        sums.products += np.vecdot(rows[:colors, None], rows[:colors])
        if with_image:
            image_sum += planes
        else:
            sums.values += rows.sum(axis=1)
    if with_image:
        sums.image = image_sum.astype(np.float64)
        sums.values = sums.image.sum(axis=(1, 2))
    return sums
