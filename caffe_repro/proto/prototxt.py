"""Net and solver files, parsed and brought up to the current syntax."""

from dataclasses import dataclass, replace
from pathlib import Path

from caffe_repro import limits
from caffe_repro.errors import CaffeReproError, StrPath
from caffe_repro.files import os_errors, read_text
from caffe_repro.proto import kinds, schema, text, upgrade
from caffe_repro.proto.positions import Origin, check_limits, scan
from caffe_repro.proto.schema import Message

_PROTOTXT_FIRST = "give the net's prototxt first"


@dataclass(frozen=True)
class NetFile:
    definition: Message
    origin: Origin
    layer_origins: tuple[Origin, ...]

    def editable(self) -> "NetFile":
        """A copy whose definition may be changed, as long as its layers stay in place."""
        return replace(self, definition=schema.copy_of(self.definition))


@dataclass(frozen=True)
class SolverFile:
    definition: Message
    origin: Origin

    def editable(self) -> "SolverFile":
        return replace(self, definition=schema.copy_of(self.definition))


def read_net(path: StrPath) -> NetFile:
    return parse_net(_read(path), path)


def parse_net(prototxt: str, path: StrPath = "<net>") -> NetFile:
    definition = schema.NetParameter()
    return net_from_message(definition, text.parse(prototxt, Path(path), definition))


def net_from_message(definition: Message, origin: Origin) -> NetFile:
    upgraded = schema.copy_of(definition)
    origins = upgrade.upgrade_net(upgraded, origin)
    if not upgraded.layer:
        raise origin.error("this net has no layers")
    named = (place.of_layer(layer.name, layer.type) for layer, place in zip(upgraded.layer, origins, strict=True))
    return NetFile(upgraded, origin, tuple(named))


def read_solver(path: StrPath) -> SolverFile:
    return parse_solver(_read(path), path)


def parse_solver(prototxt: str, path: StrPath = "<solver>") -> SolverFile:
    definition = schema.SolverParameter()
    origin = text.parse(prototxt, Path(path), definition)
    upgrade.upgrade_solver(definition, origin)
    return SolverFile(definition, origin)


def read_net_or_solver(path: StrPath) -> NetFile | SolverFile:
    prototxt = _read(path)
    is_solver = kinds.kind_of_fields(scan(prototxt.split("\n")).fields) == "solver"
    return parse_solver(prototxt, path) if is_solver else parse_net(prototxt, path)


def _read(path: StrPath) -> str:
    with os_errors("read", path):
        size = Path(path).stat().st_size
    if ".caffemodel" in Path(path).suffixes and kinds.is_binary(Path(path)):
        raise CaffeReproError("this file holds weights, but a prototxt is expected here", path, _PROTOTXT_FIRST)
    if size > limits.PROTOTXT_BYTES:
        problem = f"at {size:,} bytes it is over the limit for a prototxt, {limits.PROTOTXT_BYTES:,}"
        raise CaffeReproError(problem, path, hint=f"if it holds weights, {_PROTOTXT_FIRST}")
    prototxt = read_text(path)
    check_limits(prototxt, path)
    return prototxt
