"""Caffe's database record."""

import numpy as np
from google.protobuf.message import DecodeError

from caffe_repro.data import images
from caffe_repro.data.images import BadImageError, Color, Image
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message


def parse(record: bytes | memoryview) -> Message:
    try:
        return schema.Datum.FromString(record)
    except DecodeError as error:
        raise BadImageError("the record is not a Caffe Datum") from error


def to_image(datum: Message, color: Color) -> Image:
    """As in Caffe, `color` applies to encoded records only."""
    return images.decode(datum.data, color) if datum.encoded else images.interleaved(to_planes(datum, color))


def to_planes(datum: Message, color: Color) -> Image:
    """Channels first, as raw records are stored."""
    if datum.encoded:
        return images.planar(images.decode(datum.data, color))
    data = datum.data
    values = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
    shape = (datum.channels, datum.height, datum.width)
    if min(shape) <= 0 or values.size != shape[0] * shape[1] * shape[2]:
        raise BadImageError(f"the record says {schema.format_shape(shape)} but holds {values.size:,} values")
    return values.reshape(shape)


def raw_record(image: Image, label: int) -> bytes:
    height, width, channels = image.shape
    pixels = images.planar(image).tobytes()
    datum = schema.Datum(channels=channels, height=height, width=width, data=pixels, label=label, encoded=False)
    return datum.SerializeToString()


def encoded_record(image_file: bytes, label: int) -> bytes:
    return schema.Datum(data=image_file, label=label, encoded=True).SerializeToString()
