"""The oldest prototxt, `layers { layer { type: "conv" } }`, rewritten as V1 layers."""

from caffe_repro.errors import did_you_mean
from caffe_repro.proto import schema
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import Message

# Each type's V1 name, and the message that takes its flat options.
_TYPES = {
    "conv": ("CONVOLUTION", "convolution_param"),
    "innerproduct": ("INNER_PRODUCT", "inner_product_param"),
    "pool": ("POOLING", "pooling_param"),
    "images": ("IMAGE_DATA", "image_data_param"),
    **{
        name: (name.upper(), f"{name}_param")
        for name in ("concat", "data", "dropout", "hdf5_data", "infogain_loss", "lrn", "window_data")
    },
    **{
        name: (name.upper(), None)
        for name in (
            *("accuracy", "bnll", "euclidean_loss", "flatten", "hdf5_output", "im2col", "relu", "sigmoid"),
            *("multinomial_logistic_loss", "softmax", "softmax_loss", "split", "tanh"),
        )
    },
}
_RENAMED = {
    "kernelsize": "kernel_size",
    "biasterm": "bias_term",
    "batchsize": "batch_size",
    "shuffle_images": "shuffle",
    "meanfile": "mean_file",
    "cropsize": "crop_size",
}
_KEPT_ON_THE_LAYER = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_FOR_ONE_TYPE = {"shuffle": "IMAGE_DATA", "hdf5_output_param": "HDF5_OUTPUT"}  # though other types have such fields
OLD_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def upgrade_v0_layers(layers: list[tuple[Message, Origin]]) -> list[tuple[Message, Origin]]:
    """Layers that are already V1 pass through."""
    upgraded = []
    paddings: dict[str, Message] = {}  # by the blob that each one makes
    for outer, origin in layers:
        if not outer.HasField("layer"):
            upgraded.append((outer, origin))
        elif outer.layer.type == "padding":
            if len(outer.bottom) != 1 or len(outer.top) != 1:
                raise origin.error("a padding layer takes one bottom and one top")
            paddings[outer.top[0]] = outer
        else:
            place = origin.at("layer").of_layer(outer.layer.name, outer.layer.type)
            upgraded.append((_to_v1(_absorb_padding(outer, paddings, place), place), origin))
            for top in outer.top:
                paddings.pop(top, None)
    return upgraded


def _absorb_padding(outer: Message, paddings: dict[str, Message], origin: Origin) -> Message:
    outer = schema.copy_of(outer)
    for index, bottom in enumerate(outer.bottom):
        if bottom in paddings:
            if outer.layer.type not in ("conv", "pool"):
                raise origin.error("only conv and pool layers can follow a padding layer")
            outer.layer.pad = paddings[bottom].layer.pad
            outer.bottom[index] = paddings[bottom].bottom[0]
    return outer


def _to_v1(outer: Message, origin: Origin) -> Message:
    if outer.layer.type not in _TYPES:
        raise origin.at("type").error("unknown layer type", did_you_mean(outer.layer.type, _TYPES))
    type_name, home = _TYPES[outer.layer.type]
    takes = schema.V1LayerParameter.DESCRIPTOR.fields_by_name[home].message_type.fields_by_name if home else {}
    fields: dict[str, Message] = {"type": type_name, "bottom": outer.bottom, "top": outer.top}
    for field, value in outer.layer.ListFields():
        name = _RENAMED.get(field.name, field.name.removeprefix("det_"))
        if _FOR_ONE_TYPE.get(name, type_name) != type_name:
            continue
        if name in _KEPT_ON_THE_LAYER:
            fields[name] = value
        elif name in OLD_TRANSFORM_FIELDS:
            fields.setdefault("transform_param", {})[name] = value
        elif home and name in takes:
            is_per_axis = home == "convolution_param" and name in ("pad", "kernel_size", "stride")
            fields.setdefault(home, {})[name] = [value] if is_per_axis else value
        # As in Caffe, an option of another layer type means nothing.
    return schema.V1LayerParameter(**fields)
