"""The mean image, the mean pixel and the principal components of colour."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_repro.data.images import Color, Image
from caffe_repro.data.parallel import is_thumbnail, ordered_map
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError
from caffe_repro.progress import Tracker, untracked
from caffe_repro.proto.schema import format_shape

Doubles = NDArray[np.float64]

_RECORDS_PER_TASK = 256  # whose sum of bytes fits in 16 bits
_BYTES_PER_BLOCK = 2**20  # of records that are added up together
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

    def add(self, other: "_Sums") -> "_Sums":
        self.pixels += other.pixels
        self.values += other.values
        self.products += other.products
        if self.image is not None and other.image is not None:
            self.image += other.image
        return self


def measure(records: Records, with_image: bool = True, track: Tracker = untracked) -> ColorStatistics:
    """The mean image needs records of one size; the rest does not."""
    color = records.prevailing_color()
    first, _ = records.read(0, color)
    tasks = [
        range(len(records))[start : start + _RECORDS_PER_TASK] for start in range(0, len(records), _RECORDS_PER_TASK)
    ]
    sum_over = partial(_sum_over, records, color, first, with_image)
    results = ordered_map(sum_over, tasks, 1 if is_thumbnail(first.size) else None, chunk=1)
    total = reduce(_Sums.add, track(results, len(tasks), "Averaging"))

    mean_pixel = total.values / total.pixels
    mean_color = mean_pixel[: len(total.products)]
    eigenvalues, eigenvectors = np.linalg.eigh(total.products / total.pixels - np.outer(mean_color, mean_color))
    mean_image = None if total.image is None else (total.image / len(records)).astype(np.float32)
    return ColorStatistics(len(records), mean_image, mean_pixel, eigenvalues[::-1], eigenvectors.T[::-1])


def _sum_over(records: Records, color: Color, first: Image, with_image: bool, indices: range) -> _Sums:
    channels = first.shape[2]
    colors = channels if channels <= _MOST_COLOR_CHANNELS else 0  # feature vectors have no colour
    sums = _Sums(0, np.zeros(channels), np.zeros((colors, colors)), None)
    image_sum: Image = np.zeros((channels, first.size // channels), np.uint16)
    for block in _blocks(records, color, first, with_image, indices):
        sums.pixels += block.shape[1]
        sums.products += _products(block[:colors])
        if with_image:
            exact = np.uint16 if block.dtype == np.uint8 else np.float64
            image_sum = image_sum + block.reshape(channels, -1, image_sum.shape[1]).sum(1, exact)
        else:
            sums.values += [cv2.sumElems(row)[0] for row in block] if colors else block.sum(1, np.float64)
    if with_image:
        sums.image = image_sum.reshape(channels, *first.shape[:2]).astype(np.float64)
        sums.values = sums.image.sum(axis=(1, 2))
    return sums


def _blocks(records: Records, color: Color, first: Image, same_size: bool, indices: range) -> Iterator[Image]:
    """The pixels of a few records at a time, with one row for each channel."""
    expected, waiting, size = (first.shape[2], *first.shape[:2]), [], 0
    for index, planes in zip(indices, records.read_planes(indices, color), strict=True):
        if planes.shape != expected and (same_size or len(planes) != expected[0]):
            raise CaffeReproError(
                f"it is {format_shape(planes.shape)}, but the first record is {format_shape(expected)}",
                records.where(index),
                hint="a mean image needs one size (make-lmdb --resize HxW); leave out the output file "
                "to get just the mean pixel and the colour components",
            )
        waiting.append(planes.reshape(len(planes), -1))
        size += planes.nbytes
        if size >= _BYTES_PER_BLOCK or index == indices[-1]:
            yield np.ascontiguousarray(np.concatenate(waiting, axis=1))
            waiting, size = [], 0


def _products(rows: Image) -> Doubles:
    """Of every pair of rows, from their distances: OpenCV sums those exactly, and straight from bytes."""
    squares = [cv2.norm(row, cv2.NORM_L2SQR) for row in rows]
    products = np.diag(squares)
    for i, j in combinations(range(len(rows)), 2):
        products[i, j] = products[j, i] = (squares[i] + squares[j] - cv2.norm(rows[i], rows[j], cv2.NORM_L2SQR)) / 2
    return products
