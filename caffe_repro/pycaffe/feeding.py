"""The layers that fill their own tops, a batch for each forward pass."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from caffe_repro.data.feed import FeedSetup, PendingBatch
from caffe_repro.data.parallel import usable_cores
from caffe_repro.layers import Layer
from caffe_repro.layers.fillers import filled
from caffe_repro.layers.generators import DummyData
from caffe_repro.layers.sources import FedSource
from caffe_repro.net.plan import Plan
from caffe_repro.proto.schema import format_shape
from caffe_repro.pycaffe.runners import Runner
from caffe_repro.pycaffe.runtime import HOST
from caffe_repro.solver.streams import Streams


class Reader:
    """A net's data layers. A script's passes and its solver's go on from the same positions."""

    def __init__(self, plan: Plan, seed: int):
        self._plan, self._seed = plan, seed
        self._ahead: dict[FedSource, tuple[range, PendingBatch]] = {}

    @cached_property
    def streams(self) -> Streams:
        """Opened on first use: many scripts load a training net only for its weights."""
        return Streams(self._plan, FeedSetup(self._seed, HOST, usable_cores()))

    def reseed(self, seed: int) -> None:
        if seed != self._seed and "streams" in vars(self):
            vars(self).pop("streams").close()
            self._ahead.clear()
        self._seed = seed

    def next_batch(self, source: FedSource) -> list[torch.Tensor]:
        streams, size = self.streams, source.batch_size
        index = streams.sources.index(source)
        feed, start = streams.feeds[index], streams.positions[index]
        wanted, following = range(start, start + size), range(start + size, start + 2 * size)
        requested, pending = self._ahead.pop(source, (None, None))
        batch = (pending if pending and requested == wanted else feed.request(wanted))()
        self._ahead[source] = following, feed.request(following)
        streams.positions[index] = following.start
        return batch


class FedRunner(Runner):
    def set_up(self, source: FedSource, reader: Reader) -> None:
        self._source, self._reader = source, reader

    def forward(self, device: torch.device) -> None:
        for top, values in zip(self.tops, self._reader.next_batch(self._source), strict=False):
            top.store(values)


class MemoryRunner(Runner):
    """Cycles through the script's arrays. They are not copied, so the script may refill them."""

    def set_up(self, layer: Layer) -> None:
        self._layer, self._shape, self._position = layer, layer.top_shapes()[0], 0
        self._arrays: tuple[Any, Any] | None = None

    def set_arrays(self, data: Any, labels: Any) -> None:
        data, labels = np.asarray(data), np.asarray(labels)
        if data.shape[1:] != self._shape[1:] or not len(data) or len(data) % self._shape[0]:
            raise self._layer.error(
                f"the data is {format_shape(data.shape)}, which is not whole batches of {format_shape(self._shape)}"
            )
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            raise self._layer.error(f"the labels are {format_shape(labels.shape)}, for {len(data)} samples")
        self._arrays, self._position = (data, labels), 0

    def forward(self, device: torch.device) -> None:
        if self._arrays is None:
            raise self._layer.error("it has no data", hint="call net.set_input_arrays(data, labels) first")
        size = self._shape[0]
        data, labels = (array[self._position : self._position + size] for array in self._arrays)
        self.tops[0].assign(data)
        self.tops[1].assign(labels.reshape(size, 1, 1, 1))
        self._position = (self._position + size) % len(self._arrays[0])


class DummyRunner(Runner):
    """Constant tops are filled only once, so scripts use them as inputs."""

    def set_up(self, layer: DummyData) -> None:
        self._fillers = layer.fillers
        self._fill(constant=True)

    def forward(self, device: torch.device) -> None:
        self._fill(constant=False)

    def _fill(self, constant: bool) -> None:
        for top, filler in zip(self.tops, self._fillers, strict=True):
            if (filler.type == "constant") == constant:
                top.store(filled(filler, top.shape))
