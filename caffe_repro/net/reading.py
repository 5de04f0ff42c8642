"""From a net file to its plan, in one call."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from caffe_repro.errors import CaffeReproError, StrPath, all_at_once
from caffe_repro.files import read_text
from caffe_repro.graph.ir import Graph
from caffe_repro.graph.state import NetState
from caffe_repro.graph.wiring import build_graph
from caffe_repro.layers.own_options import stow_blocks
from caffe_repro.layers.registry import own_option_names, unknown_types
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.proto import prototxt, text
from caffe_repro.proto.prototxt import NetFile, SolverFile
from caffe_repro.proto.schema import PHASES, Phase, Shape
from caffe_repro.vgg.configs import command_that_writes


def read_net_file(path: StrPath) -> NetFile:
    with _explained(path):
        return _net_with_own_options(path) or prototxt.read_net(path)


def read_net_or_solver(path: StrPath) -> NetFile | SolverFile:
    with _explained(path):
        if net := _net_with_own_options(path):
            return net
        return prototxt.read_net_or_solver(path)


def _net_with_own_options(path: StrPath) -> NetFile | None:
    """The net, if it has options that a user's layer has declared and the schema lacks."""
    written = read_text(path) if own_option_names() else ""
    if (stowed := stow_blocks(written, own_option_names())) == written:
        return None
    net, lines = prototxt.parse_net(stowed, path), written.split("\n")  # errors quote the file as it was written
    origins = tuple(replace(origin, lines=lines) for origin in net.layer_origins)
    return NetFile(net.definition, replace(net.origin, lines=lines), origins)


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    """Adds what the parser cannot know: how to make a missing VGG file, and which layer types are unknown."""
    if (command := command_that_writes(Path(path))) and not Path(path).exists():
        raise CaffeReproError("not found", path, hint=f"make it with: {command}")
    try:
        yield
    except text.UnknownFieldsError as error:
        current = (layer for layer in text.layers_in(error.origin) if layer.at("type").span.token[:1] in "\"'")
        types = unknown_types((layer.span.text_of("type"), layer) for layer in current)
        raise all_at_once(types + error.errors, "unknown names") from None


def read_graph(net: NetFile | StrPath, phase: Phase = "TEST", stages: Iterable[str] = (), level: int = 0) -> Graph:
    if phase not in PHASES:
        raise CaffeReproError(f'phase must be "TRAIN" or "TEST", not {phase!r}')
    state = NetState(phase, level, frozenset([stages] if isinstance(stages, str) else stages))
    return build_graph(net if isinstance(net, NetFile) else read_net_file(net), state)


def read_plan(
    net: NetFile | StrPath,
    phase: Phase = "TEST",
    stages: Iterable[str] = (),
    level: int = 0,
    input_shapes: Mapping[str, Shape] | None = None,
) -> Plan:
    return plan_net(read_graph(net, phase, stages, level), input_shapes)
