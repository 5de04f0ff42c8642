"""The arithmetic half of a transform. It runs wherever the batch is, so CPU and GPU share this code."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from caffe_repro.data.transform import Transform  # which would bring OpenCV to every net


class Crops(NamedTuple):
    """A batch whose arithmetic is still to be done, so that a kernel can do it as it reads the pixels."""

    pixels: Tensor  # NHWC
    means: Tensor  # for each image and channel, with any colour shift in it
    flips: Tensor | None
    scale: float

    @property
    def shape(self) -> torch.Size:
        count, height, width, channels = self.pixels.shape
        return torch.Size((count, channels, height, width))

    @property
    def largest(self) -> Tensor:
        """A bound on the magnitude of the finished values, if the pixels are bytes."""
        return torch.maximum(self.means, 255 - self.means).amax() * abs(self.scale)

    def finished(self) -> Tensor:
        """The net's float32 NCHW input, which is channels-last in memory."""
        return _finished(self.pixels, self.means[:, None, None, :], self.flips, self.scale)


class Augmenter:
    def __init__(self, transform: "Transform", device: torch.device):
        self._scale = transform.scale
        self._mean_pixel = torch.tensor(transform.mean_pixel or (0.0,), device=device)
        mean_image = transform.mean_image
        self._mean_image = None if mean_image is None else torch.tensor(mean_image, device=device)

    def __call__(
        self, crops: Tensor, offsets: Tensor | None = None, shifts: Tensor | None = None, flips: Tensor | None = None
    ) -> Tensor:
        """From NHWC crops to the net's input."""
        batch = self.deferred(crops, offsets, shifts, flips)
        return batch.finished() if isinstance(batch, Crops) else batch

    def deferred(
        self, crops: Tensor, offsets: Tensor | None = None, shifts: Tensor | None = None, flips: Tensor | None = None
    ) -> Tensor | Crops:
        """Bytes with a mean pixel are left for the net to finish."""
        if self._mean_image is None:
            means = self._mean_pixel if shifts is None else self._mean_pixel - shifts
            batch = Crops(crops, means.expand(len(crops), crops.shape[3]).contiguous(), flips, self._scale)
            return batch if crops.dtype == torch.uint8 else batch.finished()
        mean = self._mean_image
        if offsets is not None:
            # Caffe reads the mean at each crop's own offset, before the flip.
            windows = mean.unfold(0, crops.shape[1], 1).unfold(1, crops.shape[2], 1)
            mean = _flipped(windows[offsets[:, 0], offsets[:, 1]].permute(0, 2, 3, 1), flips)
        return _finished(crops, mean if shifts is None else mean - shifts[:, None, None, :], flips, self._scale)


def _finished(crops: Tensor, mean: Tensor, flips: Tensor | None, scale: float) -> Tensor:
    batch = _flipped(crops, flips) - mean  # flipped while they are still a quarter of the size
    if scale != 1:
        batch *= scale
    return batch.permute(0, 3, 1, 2)


def _flipped(batch: Tensor, flips: Tensor | None) -> Tensor:
    return batch if flips is None else torch.where(flips[:, None, None, None], batch.flip(2), batch)
