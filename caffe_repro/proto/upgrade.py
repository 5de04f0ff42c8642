"""Old generations of prototxt, rewritten in place in the current syntax."""

from itertools import zip_longest

from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import Message, enum_name
from caffe_repro.proto.upgrade_v0 import OLD_TRANSFORM_FIELDS, upgrade_v0_layers

_IRREGULAR_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_V1_PARAM_LISTS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_OLD_TRANSFORM_HOMES = ("data_param", "image_data_param", "window_data_param")
_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # in the old enum's order


def upgrade_net(net: Message, origin: Origin) -> list[Origin]:
    """Returns where each of the upgraded net's layers was written."""
    if net.layers and net.layer:
        raise origin.at("layers").error(
            "old `layers` blocks and current `layer` blocks are mixed", hint="write them all one way"
        )
    origins = [origin.at("layer", index) for index in range(len(net.layer))]
    old = [(layer, origin.at("layers", index)) for index, layer in enumerate(net.layers)]
    for v1, place in upgrade_v0_layers(old):
        net.layer.append(_from_v1(v1, place))
        origins.append(place)
    net.ClearField("layers")

    for layer, place in zip(net.layer, origins, strict=True):
        if old:
            _move_transform_fields(layer)
        else:
            _refuse_old_transform_fields(layer, place.of_layer(layer.name, layer.type))
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for statistic in layer.param:
                statistic.lr_mult = statistic.decay_mult = 0

    if net.input:
        net.layer.insert(0, _input_layer(net, origin.at("input")))
        origins.insert(0, origin.at("input"))
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)
    return origins


def upgrade_solver(solver: Message, origin: Origin) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise origin.at("solver_type").error("both solver_type and type are given", hint="keep only type")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")


def _from_v1(v1: Message, origin: Origin) -> Message:
    old_type = enum_name(v1, "type")
    if old_type == "NONE":
        raise origin.of_layer(v1.name, "").error("the layer has no type")
    kept = {field.name: value for field, value in v1.ListFields() if field.name not in ("type", *_V1_PARAM_LISTS)}
    layer = schema.LayerParameter(**kept)
    layer.type = _IRREGULAR_V1_TYPES.get(old_type) or old_type.title().replace("_", "")
    for values in zip_longest(*(getattr(v1, name) for name in _V1_PARAM_LISTS)):
        layer.param.add(**dict(zip(_V1_PARAM_LISTS.values(), values, strict=True)))
    return layer


def _old_transform_fields(layer: Message) -> list[tuple[str, str]]:
    homes = [home for home in _OLD_TRANSFORM_HOMES if layer.HasField(home)]
    return [(home, name) for home in homes for name in OLD_TRANSFORM_FIELDS if getattr(layer, home).HasField(name)]


def _move_transform_fields(layer: Message) -> None:
    for home, name in _old_transform_fields(layer):
        setattr(layer.transform_param, name, getattr(getattr(layer, home), name))
        getattr(layer, home).ClearField(name)


def _refuse_old_transform_fields(layer: Message, origin: Origin) -> None:
    """Caffe ignores these in a current layer. Either reading of such a file would surprise someone."""
    for home, name in _old_transform_fields(layer):
        if getattr(getattr(layer, home), name) != getattr(layer.transform_param, name):
            raise (
                origin.at(home)
                .at(name)
                .error(
                    f"{name} has no effect inside {home}: Caffe silently ignores it",
                    hint="move it to transform_param to apply it, or delete it to get Caffe's result",
                )
            )


def _input_layer(net: Message, origin: Origin) -> Message:
    shapes = [list(shape.dim) for shape in net.input_shape]
    if not shapes and len(net.input_dim) == 4 * len(net.input):
        shapes = [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    if len(shapes) != len(net.input):
        raise origin.error("each input needs one input_shape, or four input_dim values")
    return schema.LayerParameter(
        name="input", type="Input", top=net.input, input_param={"shape": [{"dim": dims} for dims in shapes]}
    )
