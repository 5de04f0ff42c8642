"""Options for layers that users register, where the schema has no message for them.

The parser knows only the schema. So such a block of options travels as text in python_param.param_str,
the schema's place for free text, and is parsed when the layer is made.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from caffe_repro.errors import CaffeReproError
from caffe_repro.graph.ir import Node
from caffe_repro.proto.schema import Message

_TYPES = {bool: "TYPE_BOOL", int: "TYPE_INT64", float: "TYPE_FLOAT", str: "TYPE_STRING"}
_TOKEN = re.compile(r"""\#.*|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|\w+|[{}<>]""")
_LAYER_DEPTH = 1


def options_class(name: str, fields: Mapping[str, Any]) -> type:
    """A message class. Each of `fields` is a default value, or a type such as list[int] for a repeated field."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax="proto2")
    message = file.message_type.add(name=name)
    for number, (field, default) in enumerate(fields.items(), start=1):
        repeated = get_origin(default) is list
        kind = get_args(default)[0] if repeated else type(default)
        if kind not in _TYPES:
            raise CaffeReproError(f'field "{field}" must be a bool, int, float or str, or a type such as list[int]')
        text = None if repeated else str(default).lower() if kind is bool else str(default)
        label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
        message.field.add(name=field, number=number, type=_TYPES[kind], label=label, default_value=text)
    descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(descriptor.message_types_by_name[name])


def stow_blocks(prototxt: str, names: Collection[str]) -> str:
    """Turns each layer's block of one of these names into a python_param. Every line keeps its number."""
    pieces, copied, depth = [], 0, 0
    start = None
    for token in _TOKEN.finditer(prototxt):
        depth += (token[0] in "{<") - (token[0] in "}>")
        if depth == _LAYER_DEPTH and token[0] in names:
            start = token.start()
        elif depth == _LAYER_DEPTH and start is not None and token[0] in "}>":
            block = prototxt[start : token.end()]
            literal = "".join(f"\\{byte:03o}" for byte in block.encode(errors="replace"))
            pieces += [prototxt[copied:start], f'python_param {{ param_str: "{literal}" }}', "\n" * block.count("\n")]
            start, copied = None, token.end()
    return "".join([*pieces, prototxt[copied:]])


def read_stowed(node: Node, name: str, message_class: type) -> Message:
    options = message_class()
    if block := node.definition.python_param.param_str:
        origin = node.origin.at("python_param")
        written, body = re.split(r"\s*:?\s*[{<]", block[:-1], maxsplit=1)
        if written != name:
            raise origin.error(f"its options belong in {name}, not {written}")
        try:
            text_format.Parse(body, options)
        except text_format.ParseError as error:
            raise origin.error(re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))) from None
    return options
