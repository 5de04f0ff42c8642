"""Layers whose tops are the net's inputs. Their data is opened only when it is needed."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from caffe_repro.errors import CaffeReproError
from caffe_repro.layers.base import Layer
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape

if TYPE_CHECKING:
    from caffe_repro.data.feed import Feed, FeedSetup
    from caffe_repro.data.hdf5_tables import Tables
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
        return [tuple(shape.dim) for shape in self.for_each_top("shape")]


@register("MemoryData", options="memory_data_param", bottoms=0, tops=2)
class MemoryData(Source):
    """The caller gives both tops, as for Input. Caffe too leaves arrays untransformed."""

    def top_shapes(self) -> list[Shape]:
        shape = tuple(map(self.require_positive, ("batch_size", "channels", "height", "width")))
        return [shape, shape[:1]]


@register("HDF5Data", options="hdf5_data_param", bottoms=0, tops=at_least(1))
class HDF5Data(FedSource):
    """Each top is the dataset of the same name."""

    def top_shapes(self) -> list[Shape]:
        if self.node.definition.HasField("transform_param"):
            raise self.node.origin.at("transform_param").error("HDF5Data does not transform its data")
        return [(self.batch_size, *shape) for shape in self._tables.row_shapes]

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        from caffe_repro.data.hdf5_feed import HDF5Feed

        return HDF5Feed(self._tables, setup, self.options.shuffle)

    @cached_property
    def _tables(self) -> "Tables":
        from caffe_repro.data.hdf5_tables import read_tables

        origin = self.node.origin.at("hdf5_data_param").at("source")
        return read_tables(origin.find(self.options.source, "list of HDF5 files"), tuple(self.node.definition.top))


@register("WindowData", options="window_data_param", bottoms=0, tops=2)
class WindowData(FedSource):
    """Its shapes are known, so the net can be built and given its inputs. Its window files are not read."""

    def top_shapes(self) -> list[Shape]:
        crop = self.node.definition.transform_param.crop_size
        if not crop:
            raise self.node.origin.at("transform_param").error("crop_size is missing or 0")
        return [(self.batch_size, 3, crop, crop), (self.batch_size,)]

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        raise self.error(
            "window files are not read",
            "source",
            hint="save each window as an image in its class's folder (background is class 0), "
            "run caffe-repro make-lmdb on those, and use a Data layer",
        )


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

        origin = self.node.origin.at("transform_param")
        return self.adjusted(Transform.from_message(self.node.definition.transform_param, origin))

    def adjusted(self, transform: "Transform") -> "Transform":
        """Adds what the source's own options say about reading an image."""
        return transform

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
        return open_records(origin.find(source, "database", hint=how_to_make(source)), shuffled=self.options.shuffle)

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        from caffe_repro.data.image_feed import ImageFeed
        from caffe_repro.data.image_files import ImageFiles

        training = self.node.phase == "TRAIN"
        # Loose files stand in for a database that make-lmdb would have shuffled.
        shuffle = self.options.shuffle or (training and isinstance(self.records, ImageFiles))
        return ImageFeed(self.records, self.transform, setup, training, shuffle)


@register("ImageData", options="image_data_param", bottoms=0, tops=2)
class ImageData(ImageSource):
    def open_records(self) -> "Records":
        from caffe_repro.data.list_file import read_list
        from caffe_repro.data.opening import open_records

        path = self.node.origin.at("image_data_param").at("source").find(self.options.source, "list file")
        if path.is_dir():  # given in place of the list, as by --train-data
            return open_records(path)
        # root_folder is a prefix, not a folder: it may end in the middle of a file's name.
        records = read_list(path, (Path(), self.node.origin.path.parent, path.parent), self.options.root_folder)
        records.check_present()
        return records

    def adjusted(self, transform: "Transform") -> "Transform":
        return replace(transform, color="color" if self.options.is_color else "gray", warp=self._warp)

    def open_feed(self, setup: "FeedSetup") -> "Feed":
        from caffe_repro.data.image_feed import ImageFeed
        from caffe_repro.data.sampling import derived_seed

        most = self.options.rand_skip
        skip = derived_seed(setup.seed, most) % most if most else 0
        training = self.node.phase == "TRAIN"
        shuffle = self.options.shuffle or (training and self.records.path.is_dir())
        return ImageFeed(self.records, self.transform, setup, training, shuffle, skip)

    def _image_shape(self) -> Shape:
        crop, warp = self.node.definition.transform_param.crop_size, self._warp
        sides = (crop, crop) if crop else warp
        return (3 if self.options.is_color else 1, *sides) if sides else self._first_image_shape()

    @property
    def _warp(self) -> tuple[int, int] | None:
        height, width = self.options.new_height, self.options.new_width
        if bool(height) != bool(width):
            raise self.error("give both new_height and new_width, or neither", "new_height" if height else "new_width")
        return (height, width) if height else None
