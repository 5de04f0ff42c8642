"""BlobProto to arrays and back, inside binary files of any size."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe_repro.errors import CaffeReproError, StrPath, counted
from caffe_repro.files import atomic_output, os_errors
from caffe_repro.proto import kinds, schema, wire
from caffe_repro.proto.schema import Message, Shape, format_shape

Floats = NDArray[np.float32]

_LEGACY_DIMS = ("num", "channels", "height", "width")
_DATA, _DIFF = schema.BlobProto.DATA_FIELD_NUMBER, schema.BlobProto.DIFF_FIELD_NUMBER


@dataclass(frozen=True)
class StoredBlob:
    values: Floats
    legacy: bool = False  # its shape was written as num, channels, height, width

    def fits(self, shape: Shape) -> bool:
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.values.shape == (*padding, *shape)


def from_message(blob: Message, values: Floats | None = None) -> StoredBlob:
    """Raises ValueError if the values do not fill the shape."""
    legacy = any(blob.HasField(name) for name in _LEGACY_DIMS)
    shape = tuple(getattr(blob, name) for name in _LEGACY_DIMS) if legacy else tuple(blob.shape.dim)
    if blob.double_data or values is None:
        values = np.array(blob.double_data or blob.data, np.float32)
    if min(shape, default=0) < 0 or values.size != math.prod(shape):
        raise ValueError(f"a blob of shape {format_shape(shape)} holds {counted(values.size, 'value')}")
    return StoredBlob(values.reshape(shape), legacy)


def encode(values: Floats, diff: Floats | None = None) -> list[wire.Chunk]:
    """A BlobProto whose large chunks are views of the arrays."""
    chunks: list[wire.Chunk] = [schema.BlobProto(shape={"dim": values.shape}).SerializeToString()]
    for number, array in ((_DATA, values), (_DIFF, diff)):
        if array is not None:
            chunks += wire.delimited(number, [np.ascontiguousarray(array, "<f4").reshape(-1).view(np.uint8).data])
    return chunks


def write_message(path: StrPath, chunks: Sequence[wire.Chunk]) -> None:
    if wire.size_of(chunks) > wire.LARGEST_MESSAGE:
        raise CaffeReproError(
            "the file would pass protobuf's limit of 2 GiB, and Caffe could not read it",
            path,
            hint="use HDF5: a name that ends in .h5, or snapshot_format: HDF5",
        )
    with atomic_output(path) as partial, partial.open("wb") as file:
        file.writelines(chunks)


@dataclass(frozen=True)
class BinaryFile:
    """Headers are read through the map. Arrays are read from the file, so they are in memory only once."""

    file: BinaryIO
    data: mmap.mmap

    def fields(self, within: wire.Field | None = None) -> Iterator[wire.Field]:
        if within is None:
            return wire.fields(self.data, 0, len(self.data))
        if within.wire_type != wire.LENGTH_DELIMITED:
            raise wire.WireError
        return wire.fields(self.data, within.start, within.end)

    def whole(self, field: wire.Field) -> bytes:
        return self.data[field.tag_start : field.end]

    def text(self, field: wire.Field) -> str:
        return self.data[field.start : field.end].decode(errors="replace")

    def blob(self, within: wire.Field | None = None) -> StoredBlob:
        header, packed = [], []
        for field in self.fields(within):
            if field.number == _DATA and field.wire_type != wire.LENGTH_DELIMITED:
                # One tag per value: legal, but Caffe never writes it, so speed does not matter.
                whole = self.data[within.start : within.end] if within else self.data[:]
                return from_message(schema.BlobProto.FromString(whole))
            if field.number == _DATA:
                packed.append(self._floats(field))
            elif field.number != _DIFF:
                header.append(self.whole(field))
        values = packed[0] if len(packed) == 1 else np.concatenate([np.empty(0, np.float32), *packed])
        return from_message(schema.BlobProto.FromString(b"".join(header)), values)

    def _floats(self, field: wire.Field) -> Floats:
        count, remainder = divmod(field.end - field.start, 4)
        if remainder:
            raise wire.WireError
        self.file.seek(field.start)
        return np.fromfile(self.file, "<f4", count)


@contextmanager
def open_binary(path: Path, what: str) -> Iterator[BinaryFile]:
    """Any fault in the bytes, found inside the block, becomes an error about this file."""
    kinds.checked_head(path)
    try:
        with (
            os_errors("read", path),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            yield BinaryFile(file, data)
    except wire.CutShortError as error:
        raise CaffeReproError(f"this is not a {what}, or it is cut short", path) from error
    except (wire.WireError, DecodeError) as error:
        raise CaffeReproError(f"this is not a {what}, or it is damaged", path) from error
    except ValueError as error:
        raise CaffeReproError(f"this is not a {what}, or it is damaged: {error}", path) from error


def read_blob_file(path: StrPath, what: str = "blob file") -> Floats:
    """A file that holds one bare blob, such as a mean image."""
    with open_binary(Path(path), what) as binary:
        return binary.blob().values


def write_mean_file(path: StrPath, mean: Floats) -> None:
    """Caffe reads a mean image only with legacy dims."""
    channels, height, width = mean.shape
    blob = schema.BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel())
    write_message(path, [blob.SerializeToString()])
