"""Decoding, resizing and encoding, by the same OpenCV calls as Caffe. Images are HWC and BGR."""

import math
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_repro import limits

Image = NDArray[Any]  # uint8, or float32 from a record's float_data
Color = Literal["color", "gray", "stored"]

_FLAGS = {"color": cv2.IMREAD_COLOR, "gray": cv2.IMREAD_GRAYSCALE, "stored": cv2.IMREAD_UNCHANGED}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"IEND"
_PNG_DEPTH_OFFSET = 24
_RESIZE_MARGIN = 4  # pixels, so that no kept value feels the cut
_FEWEST_VALUES_FOR_OPENCV = 10_000
_TOO_LARGE = f"the image is over the limit of {limits.IMAGE_PIXELS:,} pixels"

# We report a bad image ourselves, with its name.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class BadImageError(Exception):
    """Says what is wrong; the caller knows which image it is."""


def decode(data: bytes, color: Color) -> Image:
    image = _decode(data, _FLAGS[color])
    if image.dtype != np.uint8:
        raise BadImageError("the image has more than 8 bits per channel; set force_color or force_gray")
    return _with_channel_axis(image)


def check_decodable(data: bytes) -> tuple[int, int]:
    """Returns the height and the width in eighths, rounded up."""
    if not data.startswith(_JPEG_START):
        height, width, _ = _decode(data, cv2.IMREAD_COLOR).shape
        return -(-height // 8), -(-width // 8)
    # At an eighth of the size a JPEG is still read to its end, in well under half the time.
    rows, columns = _decode(data, cv2.IMREAD_REDUCED_GRAYSCALE_8).shape
    if (8 * rows - 7) * (8 * columns - 7) > limits.IMAGE_PIXELS:
        raise BadImageError(_TOO_LARGE)
    return rows, columns


def _decode(data: bytes, flags: int) -> Image:
    if not data:
        raise BadImageError("the image file is empty")
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        problem = _TOO_LARGE if "MAX_IMAGE" in error.err else f"the image cannot be decoded: {error.err}"
        raise BadImageError(problem) from error
    if image is not None:
        return image
    for start, end in ((_JPEG_START, _JPEG_END), (_PNG_START, _PNG_END)):
        if data.startswith(start) and end not in data[-16:]:
            raise BadImageError("the image is cut short")
    raise BadImageError("the file is damaged, or is not an image")


def is_gray(data: bytes) -> bool:
    return _decode(data, cv2.IMREAD_ANYCOLOR).ndim == 2


def is_16_bit_png(data: bytes) -> bool:
    return data.startswith(_PNG_START) and data[_PNG_DEPTH_OFFSET : _PNG_DEPTH_OFFSET + 1] == b"\x10"


def encode_like(image: Image, original: bytes) -> bytes:
    """JPEG stays JPEG; anything else stays lossless."""
    return cv2.imencode(".jpg" if original.startswith(_JPEG_START) else ".png", image)[1].tobytes()


def resize(image: Image, height: int, width: int) -> Image:
    """Bilinear, without antialiasing."""
    if image.shape[:2] == (height, width):
        return image
    _check_resized(height, width)
    return _with_channel_axis(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))


def _check_resized(height: int, width: int) -> None:
    if height * width > limits.IMAGE_PIXELS:
        raise BadImageError(f"resized to {height}x{width}, {_TOO_LARGE}")


def size_at_short_side(height: int, width: int, side: int) -> tuple[int, int]:
    factor = side / min(height, width)
    return round(height * factor), round(width * factor)


def resize_short_side(image: Image, side: int) -> Image:
    return resize(image, *size_at_short_side(image.shape[0], image.shape[1], side))


def resized_corner(image: Image, size: tuple[int, ...], rows: int, columns: int) -> Image:
    """The top left of what `resize` to `size` would give, to the last bit, without the rest.

    Cutting the other two sides off first would move the sampling grid, and so change the rounding.
    """
    height, width = image.shape[:2]
    down, across = size[0] / height, size[1] / width
    needed = image[: math.ceil(rows / down) + _RESIZE_MARGIN, : math.ceil(columns / across) + _RESIZE_MARGIN]
    # Floats would round differently. And where the size would not change, OpenCV only copies, whatever the factors.
    if image.dtype != np.uint8 or needed.shape[:2] == (round(len(needed) * down), round(needed.shape[1] * across)):
        return resize(image, *size)[:rows, :columns]
    _check_resized(*size)
    resized = cv2.resize(needed, None, fx=across, fy=down, interpolation=cv2.INTER_LINEAR)
    return _with_channel_axis(resized)[:rows, :columns]


def planar(image: Image) -> Image:
    """CHW. For three channels OpenCV is several times as fast as numpy, both ways."""
    if image.shape[2] != 3 or image.size < _FEWEST_VALUES_FOR_OPENCV:
        return image.transpose(2, 0, 1)
    planes = np.empty((3, *image.shape[:2]), image.dtype)
    cv2.split(image, list(planes))
    return planes


def interleaved(planes: Image) -> Image:
    if len(planes) != 3 or planes.size < _FEWEST_VALUES_FOR_OPENCV:
        return planes.transpose(1, 2, 0)
    return cv2.merge(list(planes))


def mirrored(image: Image) -> Image:
    return _with_channel_axis(cv2.flip(image, 1))


def describe_size(image: Image) -> str:
    height, width, channels = image.shape
    return f"{channels}x{height}x{width}"


def _with_channel_axis(image: Image) -> Image:
    return image[:, :, None] if image.ndim == 2 else image
