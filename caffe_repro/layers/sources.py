"""Layers whose tops are the net's inputs. Their data is opened only when it is needed."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from caffe_repro.errors import CaffeReproError
from caffe_repro.layers.base import Layer
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape

if TYPE_CHECKING:
    from caffe_repro.data.feed import Feed, FeedSetup
    from caffe_repro.data.records import Records
    from caffe_repro.data.transform import Transform


class Source(Layer):
    """Declares shapes. The values come from the caller or, in a solver, from a feed."""


class FedSource(Source):
    """A source that reads its own data."""

    @property
    def batch_size(self) -> int:
        return self.require_positive("batch_size")

    @property
    def has_global_batch(self) -> bool:
        """Whether batch_size is the sum over all processes. In Caffe it is each one's share."""
        return False

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        raise NotImplementedError

    def is_batch_separable(self) -> bool:
        return True


@register("Input", options="input_param", bottoms=0, tops=at_least(1))
class Input(Source):
    def top_shapes(self) -> list[Shape]:
        shapes, tops = [tuple(shape.dim) for shape in self.options.shape], len(self.node.tops)
        if len(shapes) not in (1, tops):
            raise self.error(f"it has {len(shapes)} shapes for {tops} tops", "shape", "give one, or one per top")
        return shapes if len(shapes) == tops else shapes * tops


class ImageSource(FedSource):
    """Gives images and, with a second top, their labels."""

    def open_records(self) -> "Records":
        raise NotImplementedError

    @cached_property
    def records(self) -> "Records":
        return self.open_records()

    @cached_property
    def transform(self) -> "Transform":
        from caffe_repro.data.transform import Transform

        return Transform.from_message(self.node.definition.transform_param, self.node.origin.at("transform_param"))

    def top_shapes(self) -> list[Shape]:
        return [(self.batch_size, *self._image_shape()), (self.batch_size,)][: len(self.node.tops)]

    def _image_shape(self) -> Shape:
        options = self.node.definition.transform_param
        if not options.crop_size:
            return self._first_image_shape()
        channels = len(options.mean_value)
        if channels < 2:
            channels = 1 if options.force_gray else 3
            # The file says enough to build the net. A fault in the data is reported when it is read.
            with suppress(CaffeReproError):
                channels = self._first_image_shape()[0]
        return channels, options.crop_size, options.crop_size

    def _first_image_shape(self) -> Shape:
        with self.records.blaming(0):
            height, width, channels = self.transform.cut(self.records.read(0, self.transform.color)[0], None)[0].shape
        return channels, height, width


@register("Data", options="data_param", bottoms=0, tops=range(1, 3))
class Data(ImageSource):
    """`backend` is not consulted: what is at `source` shows what it is."""

    @property
    def has_global_batch(self) -> bool:
        return self.options.global_batch

    def open_records(self) -> "Records":
        from caffe_repro.data.opening import how_to_make, open_records

        source = self.options.source
        origin = self.node.origin.at("data_param").at("source")
        return open_records(origin.find(source, "database", hint=how_to_make(source)))

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        from caffe_repro.data.image_feed import ImageFeed
        from caffe_repro.data.image_files import ImageFiles

        training = self.node.phase == "TRAIN"
        # Loose files stand in for a database that make-lmdb would have shuffled.
        shuffle = self.options.shuffle or (training and isinstance(self.records, ImageFiles))
        return ImageFeed(self.records, self.transform, setup, training, shuffle)
