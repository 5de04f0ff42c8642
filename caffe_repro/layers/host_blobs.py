"""Blobs and layers as pycaffe code sees them: numpy arrays that are changed in place."""

import math
from collections.abc import Sequence

import numpy as np

from caffe_repro.proto.blobs import Floats

TRAIN, TEST = 0, 1


class Blob:
    """`data` and `diff` are live float32 views. As in pycaffe, they are written with `blob.data[...] = values`."""

    def __init__(self, *dims: int):
        self._data = self._diff = np.zeros(0, np.float32)
        self.reshape(*dims)

    def reshape(self, *dims: int) -> None:
        """As in Caffe, the values stay unless the blob outgrows its memory."""
        self.shape = tuple(map(int, dims))
        if self.count > self._data.size:
            self._data, self._diff = np.zeros(self.count, np.float32), np.zeros(self.count, np.float32)

    def assign(self, values: Floats) -> None:
        self.reshape(*values.shape)
        self.data[...] = values

    @property
    def data(self) -> Floats:
        return self._data[: self.count].reshape(self.shape)

    @property
    def diff(self) -> Floats:
        return self._diff[: self.count].reshape(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    num = property(lambda self: self._legacy_side(0))
    channels = property(lambda self: self._legacy_side(1))
    height = property(lambda self: self._legacy_side(2))
    width = property(lambda self: self._legacy_side(3))

    def _legacy_side(self, axis: int) -> int:
        return self.shape[axis] if axis < len(self.shape) else 1


class BlobVec(list[Blob]):
    def add_blob(self, *dims: int) -> None:
        self.append(Blob(*dims))


class HostLayer:
    """What a Python layer's module knows as `caffe.Layer`."""

    type = "Python"
    param_str: str
    phase: int
    blobs: BlobVec

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        pass

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        pass

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        raise NotImplementedError("the class has no forward method")

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        raise NotImplementedError("the class has no backward method")
