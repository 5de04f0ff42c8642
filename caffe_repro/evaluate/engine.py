"""Runs passes over a set of images: each image is decoded once, and views of one shape go through a net together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe_repro.data import images
from caffe_repro.data.images import BadImageError, Color, Image
from caffe_repro.data.parallel import ordered_map
from caffe_repro.data.records import Records
from caffe_repro.data.upload import Uploader
from caffe_repro.evaluate.model import Model
from caffe_repro.evaluate.padding import tolerates_padding
from caffe_repro.evaluate.views import Pass, View
from caffe_repro.fast.precision import is_reduced
from caffe_repro.fast.world import World
from caffe_repro.net.memory import format_bytes
from caffe_repro.net.splitting import activation_bytes
from caffe_repro.progress import Tracker, untracked

_PADDING_GRAIN = 32  # VGG's stride: all images of one padded shape have score maps of one size
_BATCH_BYTES = {"cuda": 8 * 2**30, "cpu": 2**29}  # of activations; chosen, not tuned
_MOST_VIEWS = 1024
_WAITING_BYTES = 2**29


@dataclass(frozen=True)
class Tuning:
    """How to run. None of this changes results beyond rounding."""

    batch_size: int | None = None  # in crops; a whole image counts by its area
    workers: int | None = None
    allow_upscaling: bool = False
    pad: bool | None = None  # by default on a GPU, where few shapes matter more than a little waste


@dataclass
class _Queue:
    views: list[View] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)


_Key = tuple[Model, bool, int, tuple[int, ...]]  # the model, whether it runs densely, the target, and the size


@torch.no_grad()
def run_passes(
    records: Records, passes: Sequence[Pass], world: World, tuning: Tuning, track: Tracker = untracked
) -> tuple[list[Tensor], list[int]]:
    """For each target, one row per image in the data's order; and the images' labels as stored."""
    mine = range(world.rank, len(records), world.size)
    labels = torch.zeros(len(records), dtype=torch.int64)
    batcher = _Batcher(passes, len(records), world, tuning)
    prepared = ordered_map(partial(_prepare, records, passes, batcher), mine, tuning.workers or world.cores, chunk=2)
    torch.backends.cudnn.benchmark = False  # or each new shape would be tuned
    for index, (label, all_views) in zip(mine, track(prepared, len(mine), "Scoring"), strict=True):
        labels[index] = label
        for each, views in zip(passes, all_views, strict=True):
            batcher.add(each, index, views)
    batcher.drain()
    return [world.summed(result).cpu() for result in batcher.results], world.summed(labels.to(world.device)).tolist()


def _prepare(records: Records, passes: Sequence[Pass], batcher: "_Batcher", index: int) -> tuple[int, list[list[View]]]:
    decoded: dict[Color, Image] = {}
    resized: dict[tuple[Color, tuple[int, ...]], Image] = {}
    all_views = []
    for each in passes:
        color = each.model.color
        if color not in decoded:
            decoded[color], label = records.read(index, color)
        with records.blaming(index):
            size = each.size_of(decoded[color])
            batcher.check_fits(each, size)
            if (color, size) not in resized:
                resized[color, size] = images.resize(decoded[color], *size)
            all_views.append(each.views(resized[color, size]))
    return label, all_views


class _Batcher:
    def __init__(self, passes: Sequence[Pass], count: int, world: World, tuning: Tuning):
        self._upload, self._tuning = Uploader(world.device), tuning
        on_gpu = world.device.type == "cuda"
        self._memory = world.usable_memory()
        self._batch_bytes = min(_BATCH_BYTES["cuda" if on_gpu else "cpu"], self._memory // 3)
        self._bytes_per_pixel = {
            each.model: activation_bytes(each.model.net.plan, False, is_reduced(each.model.net.precision))
            / math.prod(each.model.input_shape[1:])
            for each in passes
        }
        dense_models = {each.model: each.model.dense_net.plan for each in passes if each.method == "dense"}
        pad = on_gpu if tuning.pad is None else tuning.pad
        self._padded = {model for model, plan in dense_models.items() if pad and tolerates_padding(plan)}
        shapes = {
            each.target: each.model.output_shape[: 1 if each.method == "dense" or each.model.gives_posteriors else None]
            for each in passes
        }
        self.results = [torch.zeros((count, *shapes[target]), device=world.device) for target in range(len(shapes))]
        self._queues: dict[_Key, _Queue] = {}
        self._waiting_bytes = 0

    def check_fits(self, each: Pass, size: Sequence[int]) -> None:
        needed = math.prod(size) * (self._bytes_per_pixel[each.model] if each.method == "dense" else 3)
        if needed > self._memory:
            raise BadImageError(
                f"at {size[0]}x{size[1]} it needs about {format_bytes(needed)}, more memory than there is"
            )

    def add(self, each: Pass, image: int, views: list[View]) -> None:
        is_dense, size = each.method == "dense", views[0].pixels.shape[:2]
        if is_dense and each.model in self._padded:
            size = tuple(math.ceil(side / _PADDING_GRAIN) * _PADDING_GRAIN for side in size)
        key, capacity = (each.model, is_dense, each.target, size), self._capacity(each.model, size)
        for view in views:
            queue = self._queues.setdefault(key, _Queue())
            queue.views.append(view)
            queue.images.append(image)
            queue.weights.append(each.weight / len(views))
            self._waiting_bytes += view.pixels.nbytes
            if len(queue.views) >= capacity:
                self._run(key)
        while self._waiting_bytes > _WAITING_BYTES:  # rare shapes must not pile up
            self._run(max(self._queues, key=lambda key: len(self._queues[key].views) * math.prod(key[3])))

    def drain(self) -> None:
        for key in list(self._queues):
            self._run(key)

    def _capacity(self, model: Model, size: Sequence[int]) -> int:
        if self._tuning.batch_size:
            return self._tuning.batch_size * math.prod(model.input_shape[1:]) // math.prod(size)
        return min(_MOST_VIEWS, int(self._batch_bytes / (self._bytes_per_pixel[model] * math.prod(size))))

    def _run(self, key: _Key) -> None:
        (model, is_dense, target, size), queue = key, self._queues.pop(key)
        self._waiting_bytes -= sum(view.pixels.nbytes for view in queue.views)
        batch = self._input(model, queue.views, size, is_dense)
        if is_dense:
            rows = model.dense_net.averaged(batch, [view.pixels.shape[:2] for view in queue.views])
        else:
            (rows,) = model.net(batch).values()
        if model.gives_posteriors:
            rows = rows.flatten(1).softmax(1)
        weights = self._upload(torch.tensor(queue.weights)).view(-1, *[1] * (rows.ndim - 1))
        self.results[target].index_add_(0, self._upload(torch.tensor(queue.images)), rows * weights)

    def _input(self, model: Model, views: list[View], size: Sequence[int], is_dense: bool) -> Any:
        first = views[0].pixels
        dtype = torch.uint8 if first.dtype == np.uint8 else torch.float32
        host = self._upload.empty(len(views), *size, first.shape[2], dtype=dtype)
        for slot, view in zip(host.numpy(), views, strict=True):
            # A whole image is flipped here, so that it stays at the left of its padding.
            pixels = images.mirrored(view.pixels) if is_dense and view.is_flipped else view.pixels
            slot[: pixels.shape[0], : pixels.shape[1]] = pixels
        if is_dense:
            return model.augment(self._upload(host))
        offsets = self._upload(torch.tensor([view.offset for view in views]))
        flips = self._upload(torch.tensor([view.is_flipped for view in views]))
        return model.augment.deferred(self._upload(host), offsets, flips=flips)
