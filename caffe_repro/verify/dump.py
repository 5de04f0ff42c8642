"""What another implementation computed for a net, layer by layer. dump_caffe.py writes it."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from caffe_repro.errors import CaffeReproError, StrPath
from caffe_repro.files import os_errors
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Phase

DUMP_SCRIPT = Path(__file__).with_name("dump_caffe.py")

Kind = Literal["top", "blob", "top_diff", "bottom_diff", "blob_diff"]

_FORMAT = 1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError)
_HOW_TO_MAKE = "make one with the script that this writes: caffe-repro verify layers --write-script dump_caffe.py"


class DumpedLayer(NamedTuple):
    name: str
    type: str
    tops: list[str]


def array_name(layer: int, kind: Kind, slot: int) -> str:
    return f"{layer}/{kind}/{slot}"


@dataclass(frozen=True)
class Dump:
    maker: str  # such as "Caffe 1.0.0"
    layers: list[DumpedLayer]
    arrays: Mapping[str, Any]  # read one at a time, as a whole dump may not fit in memory
    phase: Phase = "TEST"
    stages: tuple[str, ...] = ()
    level: int = 0
    weights: str | None = None  # the file's name; None if the weights were random, and are among the arrays
    path: StrPath | None = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], path: StrPath | None = None) -> "Dump":
        with _blaming(path):
            about = json.loads(bytes(arrays["about"]))
            if about["format"] != _FORMAT:
                raise CaffeReproError(f"its format is {about['format']}, not {_FORMAT}", path, _HOW_TO_MAKE)
            layers = [DumpedLayer(**layer) for layer in about["layers"]]
            state = about["phase"], tuple(about["stages"]), about["level"]
            return cls(about["maker"], layers, arrays, *state, about["weights"], path)

    def get(self, layer: int, kind: Kind, slot: int) -> Floats | None:
        name = array_name(layer, kind, slot)
        with _blaming(self.path):
            return np.asarray(self.arrays[name], np.float32) if name in self.arrays else None

    def all(self, layer: int, kind: Kind) -> list[Floats]:
        arrays: list[Floats] = []
        while (array := self.get(layer, kind, len(arrays))) is not None:
            arrays.append(array)
        return arrays


@contextmanager
def open_dump(path: StrPath) -> Iterator[Dump]:
    with ExitStack() as opened:
        with os_errors("read", path), _blaming(path):
            arrays = np.lib.npyio.NpzFile(opened.enter_context(Path(path).open("rb")))
        yield Dump.from_arrays(arrays, path)


@contextmanager
def _blaming(path: StrPath | None) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise CaffeReproError("this is not a dump of a net, or it is cut short", path, _HOW_TO_MAKE) from error
