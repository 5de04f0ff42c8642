"""Telling what a file really is, whatever its name says."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from caffe_repro.errors import CaffeReproError
from caffe_repro.files import os_errors
from caffe_repro.proto import schema

TextKind = Literal["net", "solver"]

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ONNX_START = b"\x08"  # a solverstate starts so too, and only the name tells them apart
_TEXT_KINDS: dict[str, TextKind] = {"NetParameter": "net", "SolverParameter": "solver"}


class Impostor(NamedTuple):
    problem: str
    hint: str


_DOWNLOAD_AGAIN = "download it again, from the link to the raw file"
_IMPOSTORS = {
    (b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--"): Impostor(
        "this is a web page, not a Caffe file", _DOWNLOAD_AGAIN
    ),
    (b"version https://git-lfs",): Impostor(
        "this is a Git LFS pointer, not the file itself", "fetch the real one with: git lfs pull"
    ),
    (b"pk\x03\x04",): Impostor(
        "this is a zip archive or a PyTorch checkpoint, not a Caffe file",
        "unpack it, or convert a PyTorch VGG with: caffe-repro import-weights",
    ),
    (b"\x1f\x8b",): Impostor("this is a gzip archive, not a Caffe file", "unpack it first"),
}


def describe_impostor(head: bytes) -> Impostor | None:
    """What a failed download left under a Caffe file's name."""
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((impostor for marks, impostor in _IMPOSTORS.items() if start.startswith(marks)), None)


def checked_head(path: Path) -> bytes:
    """The first bytes of a file that is neither empty nor a known impostor."""
    with os_errors("read", path), path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise CaffeReproError("the file is empty", path, hint="if it was downloaded, download it again")
    if impostor := describe_impostor(head):
        raise CaffeReproError(impostor.problem, path, impostor.hint)
    if path.suffix == ".onnx" and head.startswith(_ONNX_START):
        raise CaffeReproError("this is an ONNX model, not a Caffe file", path, "give the prototxt or the caffemodel")
    return head


def is_binary(path: Path) -> bool:
    """Text has no control bytes, unless it is UTF-16 and says so."""
    head = checked_head(path)
    return not head.startswith((b"\xff\xfe", b"\xfe\xff")) and any(byte < 9 or 13 < byte < 26 for byte in head)


def kind_of_message(name: str) -> TextKind | None:
    return _TEXT_KINDS.get(name)


def kind_of_fields(names: Collection[str]) -> TextKind | None:
    """The kind of prototxt that knows more of these top-level fields."""
    as_net, as_solver = (
        sum(name in schema.DESCRIPTOR.message_types_by_name[message].fields_by_name for name in names)
        for message in _TEXT_KINDS
    )
    return None if as_net == as_solver else "net" if as_net > as_solver else "solver"
