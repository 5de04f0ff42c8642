"""The arithmetic half of a transform. It runs wherever the batch is, so CPU and GPU share this code."""

import torch
from torch import Tensor

from caffe_repro.data.transform import Transform


class Augmenter:
    def __init__(self, transform: Transform, device: torch.device):
        self._scale = transform.scale
        self._mean_pixel = torch.tensor(transform.mean_pixel or (0.0,), device=device)
        mean_image = transform.mean_image
        self._mean_image = None if mean_image is None else torch.tensor(mean_image, device=device)

    def __call__(
        self,
        crops: Tensor,
        offsets: Tensor | None = None,
        shifts: Tensor | None = None,
        flips: Tensor | None = None,
    ) -> Tensor:
        """NHWC crops to the net's float32 NCHW input, which is channels-last in memory."""
        if self._mean_image is None:
            mean = self._mean_pixel
        elif offsets is None:
            mean = self._mean_image
        else:
            # Caffe reads the mean at each crop's own offset, before the flip.
            windows = self._mean_image.unfold(0, crops.shape[1], 1).unfold(1, crops.shape[2], 1)
            mean = windows[offsets[:, 0], offsets[:, 1]].permute(0, 2, 3, 1)
            mean = mean if flips is None else _flipped(mean, flips)
        if flips is not None:
            crops = _flipped(crops, flips)  # while they are still a quarter of the size
        batch = crops - (mean if shifts is None else mean - shifts[:, None, None, :])
        if self._scale != 1:
            batch *= self._scale
        return batch.permute(0, 3, 1, 2)


def _flipped(batch: Tensor, flips: Tensor) -> Tensor:
    return torch.where(flips[:, None, None, None], batch.flip(2), batch)
