"""The schema's messages and enums, under the names that protoc would give them."""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffe_repro.proto import schema

DESCRIPTOR = schema.DESCRIPTOR

globals().update({name: getattr(schema, name) for name in DESCRIPTOR.message_types_by_name})
for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals().update({_name: EnumTypeWrapper(_enum), **{value.name: value.number for value in _enum.values}})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
