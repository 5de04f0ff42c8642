"""pycaffe's `io`. Its images are float32, height by width by channel, RGB, from 0 to 1."""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_repro.data import images
from caffe_repro.data.datum import to_planes
from caffe_repro.errors import CaffeReproError, StrPath, some_of
from caffe_repro.files import read_bytes
from caffe_repro.proto import schema
from caffe_repro.proto.blobs import Floats, from_message
from caffe_repro.proto.schema import Message, Shape, format_shape
from caffe_repro.pycaffe.proto import caffe_pb2  # noqa: F401 - scripts reach it as caffe.io.caffe_pb2

Array = NDArray[Any]

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights for red, green and blue


def load_image(filename: StrPath, color: bool = True) -> Floats:
    """Grey becomes three channels, or with `color=False` colour becomes one. Alpha is dropped."""
    data = read_bytes(filename)
    try:
        bgr: Any = images.decode(data, "color")
    except images.BadImageError as error:
        raise CaffeReproError(str(error), filename) from error
    if images.is_16_bit_png(data):
        bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    rgb = bgr[:, :, ::-1] / np.iinfo(bgr.dtype).max
    return np.ascontiguousarray(rgb if color else (rgb @ _LUMINANCE)[:, :, None], np.float32)


def resize_image(im: Array, new_dims: Sequence[int] | Array, interp_order: int = 1) -> Floats:
    """As scikit-image 0.15 does, with antialiasing. pycaffe uses that only for one or three channels."""
    from scipy import ndimage  # slow to import, and many scripts never resize

    if np.ndim(im) != 3 or len(new_dims) < 2 or min(new_dims) < 1:
        raise CaffeReproError(
            f"an array of {format_shape(np.shape(im))} cannot be resized to {format_shape(tuple(new_dims))}",
            hint="an image is height x width x channels",
        )
    zoom = np.array(new_dims[:2], float) / im.shape[:2]
    if im.shape[2] not in (1, 3):
        return ndimage.zoom(im, (*zoom, 1), order=interp_order).astype(np.float32)
    smooth = ndimage.gaussian_filter(im.astype(float), (*np.maximum(0, (1 / zoom - 1) / 2), 0), mode="mirror")
    planes = []
    for plane in smooth.transpose(2, 0, 1):
        if interp_order == 3:
            planes.append(_cubic_rows(_cubic_rows(plane, new_dims[0]).T, new_dims[1]).T)
        else:
            planes.append(ndimage.zoom(plane, zoom, order=interp_order, mode="mirror", grid_mode=True))
    return np.stack(planes, axis=2).clip(smooth.min(), smooth.max()).astype(np.float32)


def _cubic_rows(plane: Array, rows: int) -> Array:
    """For this one order scikit-image 0.15 takes the Catmull-Rom curve, not scipy's spline."""
    places = (np.arange(rows) + 0.5) * len(plane) / rows - 0.5
    neighbours = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    gaps = np.abs(neighbours - places[:, None])
    weights = np.where(gaps < 1, np.polyval([1.5, -2.5, 0, 1], gaps), np.polyval([-0.5, 2.5, -4, 2], gaps))
    return np.einsum("rn,rnc->rc", weights, np.pad(plane, [(2, 2), (0, 0)], "reflect")[neighbours + 2])


def center_crop(image: Array, crop_dims: Sequence[int] | Array) -> Array:
    (height, width), (rows, columns) = crop_dims, image.shape[:2]
    if height > rows or width > columns:
        raise CaffeReproError(f"a crop of {height}x{width} does not fit an image of {rows}x{columns}")
    top, left = (rows - height) // 2, (columns - width) // 2
    return image[top : top + height, left : left + width]


def oversample(images: Iterable[Array], crop_dims: Sequence[int] | Array) -> Floats:
    """Ten crops of each image: the corners in reading order, the centre, and then those five mirrored."""
    height, width = crop_dims
    crops = []
    for image in images:
        bands = (image[:height], image[-height:])
        five = [
            *(part for band in bands for part in (band[:, :width], band[:, -width:])),
            center_crop(image, crop_dims),
        ]
        crops += [*five, *(crop[:, ::-1] for crop in five)]
    return np.array(crops, np.float32)


class Transformer:
    """Whatever the order of the settings: resize, transpose, swap channels, raw scale, mean, input scale."""

    def __init__(self, inputs: dict[str, Shape]):
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, name: str) -> Shape:
        if name not in self.inputs:
            raise CaffeReproError(f'the transformer has no input "{name}", only {some_of(self.inputs)}')
        return tuple(self.inputs[name])

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        if sorted(order) != list(range(len(self._shape(in_)) - 1)):
            raise CaffeReproError(f'{tuple(order)} is not an order of the axes of one sample of "{in_}"')
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != self._shape(in_)[1]:
            raise CaffeReproError(f'{tuple(order)} is not an order of the {self._shape(in_)[1]} channels of "{in_}"')
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """A pixel or an image, with its channels already swapped. An image of another size is resized."""
        sample, given = self._shape(in_)[1:], np.asarray(mean)
        mean = given[:, None, None] if given.ndim == 1 else given[None] if given.ndim == 2 else given
        if mean.ndim != 3 or len(mean) != sample[0]:
            raise CaffeReproError(f'a mean of {format_shape(given.shape)} does not fit "{in_}", {format_shape(sample)}')
        if given.ndim > 1 and mean.shape != sample:
            mean = resize_image(mean.transpose(1, 2, 0), sample[1:]).transpose(2, 0, 1)
        self.mean[in_] = mean

    def preprocess(self, in_: str, data: Array) -> Floats:
        """One image, with no batch axis."""
        shape, values = self._shape(in_), np.array(data, np.float32)
        if values.shape[:2] != shape[2:]:
            values = resize_image(values, shape[2:])
        try:
            if in_ in self.transpose:
                values = values.transpose(self.transpose[in_])
            if in_ in self.channel_swap:
                values = values[list(self.channel_swap[in_])]
            values *= self.raw_scale.get(in_, 1)
            values -= self.mean.get(in_, 0)
        except (ValueError, IndexError):
            raise CaffeReproError(
                f'an image of {format_shape(np.shape(data))} does not fit "{in_}", {format_shape(shape)}',
                hint="check its number of channels, and set_transpose",
            ) from None
        values *= self.input_scale.get(in_, 1)
        return values

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undoes all but the resizing."""
        axes = len(self._shape(in_)) - 1
        values = np.array(data).squeeze()
        if in_ in self.transpose or in_ in self.mean:  # the axis of a single channel is still needed
            values = values.reshape((1,) * (axes - values.ndim) + values.shape)
        if in_ in self.input_scale:
            values /= self.input_scale[in_]
        values += self.mean.get(in_, 0)
        if in_ in self.raw_scale:
            values /= self.raw_scale[in_]
        if in_ in self.channel_swap:
            values = values[np.argsort(self.channel_swap[in_])]
        return values.transpose(np.argsort(self.transpose[in_])) if in_ in self.transpose else values


def blobproto_to_array(blob: Message, return_diff: bool = False) -> Array:
    """As float64."""
    part = "diff" if return_diff else "data"
    values = np.array(getattr(blob, f"double_{part}") or getattr(blob, part), np.float32)
    try:
        return from_message(schema.BlobProto(**_shape_fields(blob)), values).values.astype(float)
    except ValueError as error:
        raise CaffeReproError(str(error)) from error


def _shape_fields(blob: Message) -> dict[str, Any]:
    return {field.name: value for field, value in blob.ListFields() if not field.name.endswith(("data", "diff"))}


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Message:
    diffs = () if diff is None else diff.ravel().tolist()
    return schema.BlobProto(shape={"dim": arr.shape}, data=arr.ravel().tolist(), diff=diffs)


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    return schema.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(serialized: bytes) -> list[Array]:
    return [blobproto_to_array(blob) for blob in schema.BlobProtoVector.FromString(serialized).blobs]


def array_to_datum(arr: Array, label: int | None = None) -> Message:
    """From channels by height by width. uint8 is stored as bytes, and anything else as floats."""
    if arr.ndim != 3:
        raise CaffeReproError(f"a Datum is channels x height x width, not {format_shape(arr.shape)}")
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": arr.astype(float).ravel().tolist()}
    return schema.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2], label=label, **values)


def datum_to_array(datum: Message) -> Array:
    """An encoded record, which pycaffe cannot read, is decoded."""
    try:
        values = to_planes(datum, "stored")
    except images.BadImageError as error:
        raise CaffeReproError(str(error)) from error
    return np.array(values, np.uint8 if datum.data else float, order="C")
