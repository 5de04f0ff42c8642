"""Batches of rows from HDF5 files. As in Caffe, a file is read whole, and its rows are used up before the next."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from torch import Tensor

from caffe_repro.data import sampling
from caffe_repro.data.feed import Feed, FeedSetup, PendingBatch
from caffe_repro.data.hdf5_tables import Tables
from caffe_repro.data.sampling import Integers
from caffe_repro.data.upload import Uploader
from caffe_repro.errors import CaffeReproError
from caffe_repro.proto import hdf5
from caffe_repro.proto.blobs import Floats

_FILES_IN_MEMORY = 2  # a batch may straddle two
_LABELS = 1  # the top that the net's classes apply to


class HDF5Feed(Feed):
    def __init__(self, tables: Tables, setup: FeedSetup, shuffle: bool):
        self._tables, self._setup, self._shuffle = tables, setup, shuffle
        self._datasets = lru_cache(_FILES_IN_MEMORY)(self._read)
        self._order = lru_cache(2)(self._epoch_order)
        self._upload = Uploader(setup.device)
        self._loader = ThreadPoolExecutor(1, "loader")

    def __len__(self) -> int:
        return sum(self._tables.lengths)

    def request(self, numbers: range) -> PendingBatch:
        batch = self._loader.submit(self._gather, numbers)
        return lambda: [self._upload(top) for top in batch.result()]

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _gather(self, numbers: range) -> list[Tensor]:
        tops = [self._upload.empty(len(numbers), *shape) for shape in self._tables.row_shapes]
        epochs, places = np.divmod(np.arange(numbers.start, numbers.stop, numbers.step), len(self))
        for epoch in np.unique(epochs).tolist():
            slots = np.flatnonzero(epochs == epoch)
            files, rows = self._order(epoch if self._shuffle else 0)[:, places[slots]]
            for file in dict.fromkeys(files.tolist()):
                for top, dataset in zip(tops, self._datasets(file), strict=True):
                    top.numpy()[slots[files == file]] = dataset[rows[files == file]]
        return tops

    def _epoch_order(self, epoch: int) -> Integers:
        """The file, and the row in it, of each of an epoch's samples."""
        generator = np.random.default_rng(sampling.derived_seed(self._setup.seed, epoch))
        arrange = generator.permutation if self._shuffle else np.arange
        lengths = self._tables.lengths
        return np.hstack([[np.full(lengths[file], file), arrange(lengths[file])] for file in arrange(len(lengths))])

    def _read(self, file: int) -> list[Floats]:
        path, classes = self._tables.files[file], self._setup.classes
        with hdf5.reading(path, "data file") as opened:
            datasets = [np.asarray(opened[name], np.float32) for name in self._tables.names]
        if classes is not None and len(datasets) > _LABELS:
            labels = np.trunc(datasets[_LABELS])
            if (wrong := labels[~((labels >= 0) & (labels < classes)) & (labels != self._setup.ignored_label)]).size:
                raise CaffeReproError(f"label {wrong[0]:g} is outside the net's classes, 0 to {classes - 1}", path)
        return datasets
