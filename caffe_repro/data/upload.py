"""Moves batches from the host to the device."""

import torch
from torch import Tensor


class Uploader:
    def __init__(self, device: torch.device):
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Host memory to fill, which then needs no further copy before its upload."""
        return torch.empty(shape, dtype=dtype, pin_memory=self._stream is not None)

    def __call__(self, host: Tensor) -> Tensor:
        """On a stream of its own, so the copy overlaps the previous step and the host never waits."""
        if self._stream is None:
            return host.to(self._device)
        compute_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = host.pin_memory().to(self._device, non_blocking=True)
        compute_stream.wait_stream(self._stream)
        uploaded.record_stream(compute_stream)
        return uploaded
