"""Message classes, as attributes of this module: `schema.NetParameter()`.

They live in a private pool, so they cannot clash with a real `caffe_pb2` in the same process.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes are made at run time, so their fields have no static types
Phase = Literal["TRAIN", "TEST"]
Shape = tuple[int, ...]

PHASES: tuple[Phase, ...] = ("TRAIN", "TEST")  # in the order of the enum's numbers

_compiled = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("caffe.desc").read_bytes())
_pool = descriptor_pool.DescriptorPool()
DESCRIPTOR = _pool.AddSerializedFile(_compiled.file[0].SerializeToString())

for _name, _descriptor in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_factory.GetMessageClass(_descriptor)
    globals()[_name].__module__ = __name__  # so that messages, and nets that hold them, can be pickled

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def enum_name(message: Message, field: str) -> str:
    """An enum field's value as it is spelt in prototxt, such as "MAX"."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(message, field)].name


def copy_of(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
