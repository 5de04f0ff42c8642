"""Top-k error, with the uncertainty that a finite test set leaves."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_repro.proto.blobs import Floats

Z_95 = 1.959964


@dataclass(frozen=True)
class ErrorRate:
    wrong: int
    images: int

    @property
    def rate(self) -> float:
        return self.wrong / self.images

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%, which stays sensible near 0 and 1."""
        spread = Z_95**2 / self.images
        centre = (self.rate + spread / 2) / (1 + spread)
        half = math.sqrt(spread * self.rate * (1 - self.rate) + spread**2 / 4) / (1 + spread)
        return max(0.0, centre - half), min(1.0, centre + half)


def misses(posteriors: Floats, labels: NDArray[np.int64], k: int) -> NDArray[np.bool_]:
    """For each image, whether its label is outside the top k. A tie counts against it, as in the Accuracy layer."""
    own = np.take_along_axis(posteriors, labels[:, None], axis=1)
    return (posteriors >= own).sum(axis=1) > k


def error_rate(posteriors: Floats, labels: NDArray[np.int64], k: int) -> ErrorRate:
    return ErrorRate(int(misses(posteriors, labels, k).sum()), len(labels))
