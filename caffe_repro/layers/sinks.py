"""Layers without tops."""

from pathlib import Path

from caffe_repro.files import os_errors
from caffe_repro.layers.base import Layer
from caffe_repro.layers.lazy import Tensor
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape


@register("Silence", bottoms=at_least(1), tops=0)
class Silence(Layer):
    """Reads blobs, so that they are not outputs of the net."""

    arithmetic = "any"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return []

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return True


@register("HDF5Output", options="hdf5_output_param", bottoms=2, tops=0)
class HDF5Output(Layer):
    """Writes its bottoms as the 4-D datasets `data` and `label`. Later passes add rows, where Caffe aborts."""

    _has_written = False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if not self.options.file_name:
            raise self.error("file_name is missing", "file_name", hint="set it in hdf5_output_param")
        if bottoms[0][:1] != bottoms[1][:1] or max(map(len, bottoms)) > 4:
            raise self.mismatch(bottoms, 1, "have the same number of rows, and at most 4 axes")
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        import h5py

        path, mode = Path(self.options.file_name), "a" if self._has_written else "w"
        with os_errors(f"write {path}", self.node.origin.location), h5py.File(path, mode) as file:
            for name, bottom in zip(("data", "label"), bottoms, strict=True):
                rows = bottom.detach().cpu().numpy().reshape(*bottom.shape, *[1] * (4 - bottom.ndim))
                if name not in file:
                    file.create_dataset(name, (0, *rows.shape[1:]), "f4", maxshape=(None, *rows.shape[1:]))
                if file[name].shape[1:] != rows.shape[1:]:
                    raise self.error(f"its rows have changed shape since it began {path}")
                written = len(file[name])
                file[name].resize(written + len(rows), axis=0)
                file[name][written:] = rows
        self._has_written = True
        return []

    def reset(self) -> None:
        self._has_written = False
