"""The memory of a net that a script drives. Numpy holds it, so the script can change it at any time."""

from typing import Any

import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError
from caffe_repro.layers import host_blobs
from caffe_repro.proto.blobs import Floats


class Blob(host_blobs.Blob):
    def reshape(self, *dims: Any) -> None:
        if not all(hasattr(dim, "__index__") and dim >= 0 for dim in dims):
            raise CaffeReproError(
                f"a blob cannot be reshaped to {dims}", hint="give each size as an integer: blob.reshape(*shape)"
            )
        super().reshape(*dims)

    def store(self, values: Tensor) -> None:
        """Into the same memory if they fit, so that the views a script has kept stay live."""
        if values.shape != self.shape:
            self.reshape(*values.shape)
        torch.from_numpy(self.data).copy_(values.detach())

    def share_data(self, values: Floats) -> None:
        """`values` are contiguous, and as many as the blob holds."""
        self._data = values.reshape(-1)

    def share_diff(self, values: Floats) -> None:
        self._diff = values.reshape(-1)
