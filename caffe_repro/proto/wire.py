"""Just enough of protobuf's wire format to move large arrays without copying them through messages."""

import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Buffer = bytes | mmap.mmap
Chunk = bytes | memoryview

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
LARGEST_MESSAGE = 2**31 - 1  # protobuf's limit, and so Caffe's


class WireError(Exception):
    """The bytes are no protobuf message."""


class Field(NamedTuple):
    number: int
    wire_type: int
    tag_start: int
    start: int
    end: int


class CutShortError(WireError):
    """A field runs past the end of its message."""

    def __init__(self, field: Field | None = None):
        self.field = field


def fields(data: Buffer, start: int, end: int) -> Iterator[Field]:
    """The top-level fields of the message in data[start:end]."""
    while start < end:
        tag, payload = _read_varint(data, start, end)
        number, wire_type = tag >> 3, tag & 7
        if number == 0:
            raise WireError
        if wire_type == VARINT:
            stop = _read_varint(data, payload, end)[1]
        elif wire_type == LENGTH_DELIMITED:
            length, payload = _read_varint(data, payload, end)
            stop = payload + length
        elif wire_type in (FIXED32, FIXED64):
            stop = payload + (4 if wire_type == FIXED32 else 8)
        else:
            raise WireError
        field = Field(number, wire_type, start, payload, stop)
        if stop > end:
            raise CutShortError(field._replace(end=end))
        yield field
        start = stop


def _read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise CutShortError
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise WireError


def delimited(number: int, chunks: Sequence[Chunk]) -> list[Chunk]:
    """`chunks` as the payload of one field."""
    return [_varint(number << 3 | LENGTH_DELIMITED) + _varint(size_of(chunks)), *chunks]


def size_of(chunks: Sequence[Chunk]) -> int:
    return sum(map(len, chunks))


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
