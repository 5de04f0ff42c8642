"""pycaffe's way to write a net in Python: `n.conv = layers.Convolution(n.data, kernel_size=3)`."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from caffe_repro.errors import CaffeReproError, did_you_mean
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message

_OPTIONS_OF_TYPE = {
    field.message_type.name.removesuffix("Parameter"): field.name
    for field in schema.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
}


@dataclass(frozen=True, eq=False)
class Top:
    fn: "Function"
    n: int

    def to_proto(self) -> Message:
        return to_proto(self)


class Function:
    """A layer that is yet to be written."""

    def __init__(self, type_name: str, inputs: tuple[Top, ...], params: Mapping[str, Any]):
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                raise CaffeReproError(f"bottom {index} of a {type_name} layer is a {type(bottom).__name__}, not a top")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop, self.in_place = self.params.pop("ntop", 1), self.params.pop("in_place", False)
        self.tops = tuple(Top(self, slot) for slot in range(self.ntop))


class NetSpec:
    """Each attribute names a top, and a layer takes the name of its first top."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})
        if name not in tops:
            raise AttributeError(f'the NetSpec has no top "{name}"')
        return tops[name]

    def __setattr__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    __setitem__ = __setattr__

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def keys(self) -> list[str]:
        return list(self.tops)

    def to_proto(self) -> Message:
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise CaffeReproError(f'"{name}" in the NetSpec is a {type(top).__name__}, not one top')
        return _write_net(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top) -> Message:
    """The net that makes these tops, with names such as Convolution1."""
    return _write_net(tops, {})


def _write_net(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Message:
    net, unnamed = schema.NetParameter(), Counter[str]()
    written: dict[Function, Message] = {}

    def name_of(part: Top | Function, type_name: str) -> str:
        if part not in names:
            unnamed[type_name] += 1
            names[part] = f"{type_name}{unnamed[type_name]}"
        return names[part]

    for fn in _bottoms_first(ends):
        bottoms = [written[bottom.fn].top[bottom.n] for bottom in fn.inputs]
        tops = bottoms if fn.in_place else [name_of(top, fn.type_name) for top in fn.tops]
        name = name_of(fn.tops[0] if fn.tops else fn, fn.type_name)
        layer = written[fn] = net.layer.add(name=name, type=fn.type_name, bottom=bottoms, top=tops)
        for key, value in fn.params.items():
            _assign(_home_of(key, layer, fn.type_name), key, value, name)
    return net


def _bottoms_first(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Without recursion, which a ResNet would take past Python's limit."""
    done: set[Function] = set()
    pending = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while pending:
        fn = pending[-1]
        if missing := next((bottom.fn for bottom in fn.inputs if bottom.fn not in done), None):
            pending.append(missing)
        elif pending.pop() not in done:
            done.add(fn)
            yield fn


def _home_of(key: str, layer: Message, type_name: str) -> Message:
    """The type's own options if they have such a field, else the layer. Deconvolution's are Convolution's."""
    known = LAYER_TYPES.get(type_name)
    own, borrowed = _OPTIONS_OF_TYPE.get(type_name), known.options_field if known and not known.own_options else None
    options = [getattr(layer, field) for field in (own or borrowed,) if field]
    homes = [*options, layer] if own and not key.endswith("param") else [layer, *options]
    return next((home for home in homes if key in home.DESCRIPTOR.fields_by_name), (options or [layer])[0])


def _assign(message: Message, key: str, value: Any, layer_name: str) -> None:
    """A dict fills a message, and a list a repeated field."""
    fields, kind = message.DESCRIPTOR.fields_by_name, message.DESCRIPTOR.name
    if key not in fields:
        raise CaffeReproError(f'layer "{layer_name}": {kind} has no field "{key}"', hint=did_you_mean(key, fields))
    present = getattr(message, key)
    is_repeated = hasattr(present, "extend")
    try:
        for item in value if is_repeated and isinstance(value, list | tuple) else [value]:
            if isinstance(item, dict) and fields[key].message_type:
                inner = present.add() if is_repeated else present
                for inner_key, inner_value in item.items():
                    _assign(inner, inner_key, inner_value, layer_name)
            elif is_repeated:
                present.append(item)
            else:
                setattr(message, key, item)
    except (TypeError, ValueError, AttributeError) as error:
        raise CaffeReproError(f'layer "{layer_name}": {key} of {kind} cannot be {value!r}') from error


def _call(type_name: str, /, *bottoms: Top, **params: Any) -> Top | Function | tuple[Top, ...]:
    fn = Function(type_name, bottoms, params)
    return fn.tops[0] if fn.ntop == 1 else fn.tops or fn


class Layers:
    """`layers.ReLU(bottom)` gives a layer's top; with `ntop`, all of them, or the layer itself if it has none."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)
        return partial(_call, type_name)


class Parameters:
    """`params.Pooling.MAX` is a value of an enum in PoolingParameter."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(schema, f"{type_name}Parameter")


layers, params = Layers(), Parameters()
