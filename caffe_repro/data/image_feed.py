"""Batches of images: cropped by threads into pinned uint8 memory, and finished on the device."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from caffe_repro.data import images, sampling
from caffe_repro.data.augment import Augmenter, Crops
from caffe_repro.data.feed import Feed, FeedSetup, PendingBatch
from caffe_repro.data.images import Image
from caffe_repro.data.records import LabelMap, Records
from caffe_repro.data.sampling import Draws, Integers
from caffe_repro.data.transform import Transform
from caffe_repro.data.upload import Uploader
from caffe_repro.errors import CaffeReproError

log = logging.getLogger(__name__)

_SAMPLES_PER_TASK = 16


@dataclass(frozen=True)
class _HostBatch:
    indices: Integers
    model: int  # the record whose size all must have
    known: dict[int, tuple[Image, int]]  # records that have been read already
    draws: Draws
    crops: Tensor
    offsets: Tensor
    labels: Tensor


class ImageFeed(Feed):
    def __init__(
        self,
        records: Records,
        transform: Transform,
        setup: FeedSetup,
        training: bool,
        shuffle: bool,
        skip: int = 0,
    ):
        self.records, self.class_names = records, records.class_names
        self._transform, self._setup, self._training, self._skip = transform, setup, training, skip
        self._shuffle_seed = setup.seed if shuffle else None
        check_scale(records, max(transform.short_sides or [0]), setup.allow_upscaling)
        if training and not shuffle and records.is_sorted_by_class():
            log.warning(
                "%s is sorted by class, so the net will learn little; shuffle it with make-lmdb, or add "
                "'#@ shuffle: true' on a line of its own in data_param",
                records.path,
            )
        self._to_class = LabelMap(records, setup.classes, setup.class_names, setup.ignored_label)
        self._first = self._cut(0, records.read(0, transform.color)[0], None)[0]
        self._augment = Augmenter(transform, setup.device)
        self._pool = ThreadPoolExecutor(setup.workers, "loader")
        self._upload = Uploader(setup.device)

    def __len__(self) -> int:
        return len(self.records)

    def request(self, numbers: range) -> PendingBatch:
        skipped = range(numbers.start + self._skip, numbers.stop + self._skip, numbers.step)
        count = len(numbers)
        indices = sampling.record_indices(skipped, len(self), self._shuffle_seed)
        # As in Caffe, a batch of uncropped images takes its size from its own first record.
        model = 0 if self._transform.crop or self._transform.warp else int(indices[0])
        known = {model: self.records.read(model, self._transform.color)} if model else {}
        like = self._cut(model, known[model][0], None)[0] if model else self._first
        pixel_type = torch.uint8 if like.dtype == np.uint8 else torch.float32
        batch = _HostBatch(
            indices,
            model,
            known,
            sampling.draw(numbers, self._setup.seed),
            self._upload.empty(count, *like.shape, dtype=pixel_type),
            self._upload.empty(count, 2, dtype=torch.int64),
            self._upload.empty(count),
        )
        tasks = [
            self._pool.submit(self._fill, batch, range(count)[start : start + _SAMPLES_PER_TASK])
            for start in range(0, count, _SAMPLES_PER_TASK)
        ]

        def finish() -> list[Tensor | Crops]:
            for task in tasks:
                task.result()
            return self._finish(batch)

        return finish

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _cut(self, index: int, image: Image, draws: tuple[float, float, float] | None) -> tuple[Image, int, int]:
        with self.records.blaming(index):
            return self._transform.cut(image, draws)

    def _fill(self, batch: _HostBatch, rows: range) -> None:
        crops, offsets, labels = (tensor.numpy() for tensor in (batch.crops, batch.offsets, batch.labels))
        uniforms = np.column_stack([batch.draws.side, batch.draws.top, batch.draws.left])[rows].tolist()
        for row, index, draws in zip(rows, batch.indices[rows].tolist(), uniforms, strict=True):
            image, label = batch.known.get(index) or self.records.read(index, self._transform.color)
            crop, top, left = self._cut(index, image, draws if self._training else None)
            if crop.shape != crops.shape[1:] or crop.dtype != crops.dtype:
                raise CaffeReproError(
                    f"it gives {images.describe_size(crop)} {crop.dtype}, but record "
                    f'"{self.records.name(batch.model)}" gives {images.describe_size(crops[0])} {crops.dtype}; '
                    "crop_size evens out sizes, and force_color channels",
                    self.records.where(index),
                )
            crops[row], offsets[row], labels[row] = crop, (top, left), self._to_class(index, label)

    def _finish(self, batch: _HostBatch) -> list[Tensor | Crops]:
        transform = self._transform
        offsets = shifts = flips = None
        if transform.mean_image is not None:
            offsets = self._upload(batch.offsets)
        if transform.color_shift is not None and self._training:
            # Not a matrix product, whose rounding may depend on the batch's size.
            host_shifts = (batch.draws.color[:, :, None] * transform.color_shift).sum(axis=1)
            shifts = self._upload(torch.from_numpy(host_shifts).float())
        if transform.mirror:  # in TEST too, as in Caffe
            flips = self._upload(torch.from_numpy(batch.draws.flip))
        augment = self._augment.deferred if self._setup.gives_crops else self._augment
        return [augment(self._upload(batch.crops), offsets, shifts, flips), self._upload(batch.labels)]


def check_scale(records: Records, side: int, allow_upscaling: bool) -> None:
    """Enlarging shrunken images looks like the paper's larger scales, but has none of their detail."""
    if records.shrunk_to and side > records.shrunk_to and not allow_upscaling:
        raise CaffeReproError(
            f"its images were shrunk to a shorter side of {records.shrunk_to}, and scale {side} would enlarge them",
            records.path,
            hint="make the database without resizing, or give --allow-upscaling",
        )
