"""Prototxt to messages, with errors that name the file, the line and the layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from caffe_repro.errors import CaffeReproError, all_at_once, did_you_mean
from caffe_repro.proto import kinds
from caffe_repro.proto.positions import HIDE_RAW_BYTES, Origin, Span, scan
from caffe_repro.proto.schema import Message

_EXTENSION_MARK = re.compile(r"^([^\S\n]*)#@", re.MULTILINE)
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_LAYER_FIELDS = ("layer", "layers")

_FORK_OF_NAME = {
    "resize_param": "SSD",
    "distort_param": "SSD",
    "expand_param": "SSD",
    "emit_constraint": "SSD",
    "annotated_data_param": "SSD",
    "multibox_loss_param": "SSD",
    "detection_evaluate_param": "SSD",
    "smooth_l1_loss_param": "Fast R-CNN",
    **dict.fromkeys(("IMAGE_SEG_DATA", "INTERP", "MAT_WRITE", "PADDING", "SEG_ACCURACY"), "DeepLab"),
    **dict.fromkeys(("hole", "interp_param", "mat_write_param", "padding_param", "softmaxloss_param"), "DeepLab"),
}


class UnknownFieldsError(CaffeReproError):
    """Keeps its parts, so that a caller who knows the layer types can add the unknown ones."""

    def __init__(self, errors: list[CaffeReproError], origin: Origin):
        whole = all_at_once(errors, "unknown names")
        super().__init__(whole.problem, whole.where, whole.hint)
        self.errors = errors
        self.origin = origin


def parse(text: str, path: Path, message: Message) -> Origin:
    """Fills `message` from `text`, `#@` lines included."""
    active = _EXTENSION_MARK.sub(r"\1  ", text.translate(HIDE_RAW_BYTES))
    origin = Origin(path, text.split("\n"), scan(active.split("\n")))
    try:
        # Parse, unlike Merge, rejects a field that is given twice, as Caffe does.
        text_format.Parse(active, message)
    except text_format.ParseError as error:
        raise _explain(error, origin, message.DESCRIPTOR) from None
    return origin


def _explain(error: Any, origin: Origin, descriptor: Any) -> CaffeReproError:
    if impostor := kinds.describe_impostor("\n".join(origin.lines[:4]).encode(errors="replace")):
        return CaffeReproError(impostor.problem, origin.path, impostor.hint)
    kind, expected = kinds.kind_of_fields(origin.span.fields), kinds.kind_of_message(descriptor.name)
    if kind and expected and kind != expected:
        return CaffeReproError(f"this file is a {kind}, but a {expected} is expected here", origin.path)

    line = min(error.GetLine() or len(origin.lines), len(origin.lines))
    here = replace(_layer_around(line, origin), span=Span(line))
    source = origin.lines[line - 1]
    if any(quote in source.partition("#")[0] for quote in _CURLY_QUOTES):
        return here.error("a curly quote stands where a straight one belongs", hint='retype it as "')
    if re.search("has no (field|value) named", str(error)) and (unknown := list(_unknown_names(origin, descriptor))):
        return UnknownFieldsError(_without_repeats(unknown), origin)
    problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace('"caffe.', '"')
    if problem.startswith('Expected "}"'):
        return here.error(problem, hint="a block is never closed; look for a missing } above")
    if source.lstrip().startswith("#@"):
        return here.error(problem, hint="a line that starts with #@ holds fields; start a comment with '# '")
    return here.error(problem)


def layers_in(origin: Origin) -> Iterator[Origin]:
    """The layers as they are written, whether or not the file parses."""
    for name in _LAYER_FIELDS:
        for span in origin.span.fields.get(name, []):
            yield _as_layer(replace(origin, span=span))


def _as_layer(origin: Origin) -> Origin:
    named = origin.at("layer").span  # V0 nests the name one level down
    return origin.of_layer(named.text_of("name"), named.text_of("type"))


def _layer_around(line: int, origin: Origin) -> Origin:
    for layer in layers_in(origin):
        if (layer.span.line or 0) <= line <= _last_line(layer.span):
            return layer
    return origin


def _last_line(span: Span) -> int:
    last, pending = 0, [span]
    while pending:  # no recursion: a broken file can nest without limit
        span = pending.pop()
        last = max(last, span.line or 0)
        pending += [value for values in span.fields.values() for value in values]
    return last


def _unknown_names(origin: Origin, descriptor: Any) -> Iterator[CaffeReproError]:
    """Of fields and of enum values, which include the layer types of a V1 net."""
    for name, values in origin.span.fields.items():
        known = descriptor.fields_by_name.get(name)
        if known is None:
            yield origin.at(name).error(
                f'{descriptor.name} has no field "{name}"', _hint(name, descriptor.fields_by_name.keys())
            )
        elif known.enum_type:
            choices = known.enum_type.values_by_name.keys()
            what = "layer type" if known.enum_type.name == "LayerType" else name
            for span in values:
                if span.token.isidentifier() and span.token not in choices:
                    yield replace(origin, span=span).error(f"unknown {what} {span.token}", _hint(span.token, choices))
        elif known.message_type:
            is_layer = descriptor.name == "NetParameter" and name in _LAYER_FIELDS
            for span in values:
                inner = replace(origin, span=span)
                yield from _unknown_names(_as_layer(inner) if is_layer else inner, known.message_type)


def _hint(name: str, known: Iterable[str]) -> str | None:
    if name in _FORK_OF_NAME:
        return f"it belongs to the {_FORK_OF_NAME[name]} fork of Caffe, and is not supported"
    return did_you_mean(name, known)


def _without_repeats(errors: list[CaffeReproError]) -> list[CaffeReproError]:
    """Each problem at its first place, with a count of the others."""
    places = defaultdict(list)
    for error in errors:
        places[error.problem].append(error)
    return [
        CaffeReproError(f"{problem}, here and in {len(rest)} more", first.where, first.hint) if rest else first
        for problem, (first, *rest) in places.items()
    ]
