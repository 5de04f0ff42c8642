"""Net prototxt, laid out as a person would write it."""

from collections.abc import Iterable, Iterator
from textwrap import indent

from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import ALL_CONFIGS, BLOCK_WIDTHS, FC_WIDTH, LRN, weight_layers
from caffe_repro.vgg.variant import Variant

EXTENSION_NOTE = '# Lines that start with "#@" are fields that caffe-repro reads and stock Caffe skips as comments.\n'

_FILLERS = {
    "gaussian": 'weight_filler { type: "gaussian" std: 0.01 }',
    "glorot": 'weight_filler { type: "xavier" variance_norm: AVERAGE }',
}
_ZERO_BIAS = 'bias_filler { type: "constant" value: 0 }'
_DEPLOY_BATCH = 10  # as in the released files


def quoted(text: str) -> str:
    """A string literal, so that a user's path stays text."""
    special = {ord("\\"): "\\\\", ord('"'): '\\"'} | {code: f"\\{code:03o}" for code in range(32)}
    return f'"{text.translate(special)}"'


def train_net_text(variant: Variant) -> str:
    scored = ["fc8", "label"]
    parts = [
        _header(variant, "for training and validation"),
        _data_layer(variant, "TRAIN"),
        _data_layer(variant, "TEST"),
        *_body(variant, [_FILLERS[variant.chosen_init], _ZERO_BIAS]),
        "\n" + _layer("loss", "SoftmaxWithLoss", scored, ["loss"]),
        _layer("accuracy", "Accuracy", scored, ["accuracy"]),
    ]
    if variant.classes > 5:
        options = ["include { phase: TEST }", "accuracy_param { top_k: 5 }"]
        parts.append(_layer("accuracy_top5", "Accuracy", scored, ["accuracy_top5"], options))
    return "".join(parts)


def deploy_net_text(variant: Variant, subtracts_mean: bool = False) -> str:
    """With `subtracts_mean`, the net takes raw pixels and its weights hold the mean."""
    shape = " ".join(f"dim: {dim}" for dim in (_DEPLOY_BATCH, 3, variant.crop, variant.crop))
    steps = [*_scale_fields(variant.scale_range), f"crop_size: {variant.crop}"]
    parts = [
        _header(variant, "for inference"),
        "# The input is BGR, 0-255, prepared like this. short_side is the training scale, S.\n",
        indent(_block("preprocess", steps if subtracts_mean else steps + _mean_fields()), "#@ ") + "\n\n",
        _layer("data", "Input", [], ["data"], [f"input_param {{ shape {{ {shape} }} }}"]),
    ]
    if subtracts_mean:
        parts.append("# The net subtracts the mean pixel itself, so do not subtract it first.\n")
        parts.append(_layer("centered", "Bias", ["data"], ["centered"], ["param { lr_mult: 0 }"]))
    parts += _body(variant, [], "centered" if subtracts_mean else "data")
    return "".join([*parts, "\n", _layer("prob", "Softmax", ["fc8"], ["prob"])])


def _header(variant: Variant, purpose: str) -> str:
    width = "" if variant.width == 1 else f", at {variant.width:g} times the paper's width"
    return (
        f"# VGG net {variant.config} ({weight_layers(variant.config)} weight layers{width}), {purpose}.\n"
        "# Simonyan and Zisserman, Very Deep Convolutional Networks for Large-Scale Image Recognition.\n"
        f"{EXTENSION_NOTE}"
        f'name: "{variant.stem.upper()}"\n\n'
    )


def _data_layer(variant: Variant, phase: str) -> str:
    training = phase == "TRAIN"
    scales = variant.scale_range if training else (variant.test_scale,) * 2
    transform = [
        *(f"#@ {field}" for field in _scale_fields(scales)),
        f"crop_size: {variant.crop}",
        f"mirror: {str(training and variant.mirror).lower()}",
        "force_color: true",
        *_mean_fields(),
    ]
    source = [
        f"source: {quoted(variant.train_data if training else variant.val_data)}",
        "backend: LMDB",
        f"batch_size: {variant.batch_size if training else variant.test_batch_size}",
    ]
    if training:
        transform.append(indent(_color_shift(), "#@ "))
        source += ["#@ global_batch: true  # over all GPUs; stock Caffe gives each GPU this many", "#@ shuffle: true"]
    options = [f"include {{ phase: {phase} }}", _block("transform_param", transform), _block("data_param", source)]
    return _layer("data", "Data", [], ["data", "label"], options)


def _scale_fields(scales: tuple[int, ...]) -> list[str]:
    smallest, largest = scales
    return [f"short_side: {smallest}", *([f"max_short_side: {largest}"] if largest > smallest else [])]


def _mean_fields() -> list[str]:
    return [f"mean_value: {value}  # {channel}" for channel, value in zip("BGR", paper.MEAN_PIXEL, strict=True)]


def _color_shift() -> str:
    vectors = [f"eigenvector: {list(vector)}" for vector in paper.COLOR_EIGENVECTORS]
    return _block("color_shift", ["std: 0.1", f"eigenvalue: {list(paper.COLOR_EIGENVALUES)}", *vectors])


def _body(variant: Variant, fillers: list[str], blob: str = "data") -> Iterator[str]:
    for number, (block, width) in enumerate(zip(ALL_CONFIGS[variant.config], BLOCK_WIDTHS, strict=True), start=1):
        yield f"\n# Block {number}\n"
        for position, kernel in enumerate(block, start=1):
            if kernel == LRN:
                yield "# AlexNet's constants. Caffe divides alpha by local_size, so its 0.0001 is written 0.0005.\n"
                options = ["lrn_param { local_size: 5 alpha: 0.0005 beta: 0.75 k: 2 }"]
                yield _layer(f"norm{number}", "LRN", [blob], [blob := f"norm{number}"], options)
                continue
            name = f"conv{number}_{position}"
            fields = [f"num_output: {variant.widened(width)}", f"kernel_size: {kernel}", f"pad: {int(kernel) // 2}"]
            frozen = ["param { lr_mult: 0 }"] * 2 if fillers and not variant.train_convolutions else []
            options = [*frozen, _block("convolution_param", fields + fillers)]
            yield _layer(name, "Convolution", [blob], [blob := name], options)
            yield _layer(f"relu{number}_{position}", "ReLU", [blob], [blob])
        options = ["pooling_param { pool: MAX kernel_size: 2 stride: 2 }"]
        yield _layer(f"pool{number}", "Pooling", [blob], [blob := f"pool{number}"], options)

    yield "\n# Classifier\n"
    for number, outputs in ((6, variant.widened(FC_WIDTH)), (7, variant.widened(FC_WIDTH)), (8, variant.classes)):
        options = [_block("inner_product_param", [f"num_output: {outputs}", *fillers])]
        yield _layer(f"fc{number}", "InnerProduct", [blob], [blob := f"fc{number}"], options)
        if number < 8:
            yield _layer(f"relu{number}", "ReLU", [blob], [blob])
            yield _layer(f"drop{number}", "Dropout", [blob], [blob], ["dropout_param { dropout_ratio: 0.5 }"])


def _layer(name: str, type_name: str, bottoms: list[str], tops: list[str], options: Iterable[str] = ()) -> str:
    wiring = [*(f'bottom: "{bottom}"' for bottom in bottoms), *(f'top: "{top}"' for top in tops)]
    return _block("layer", [f'name: "{name}"', f'type: "{type_name}"', *wiring, *options]) + "\n"


def _block(name: str, fields: Iterable[str]) -> str:
    lines = "".join(f"  {line}\n" for field in fields for line in field.split("\n"))
    return f"{name} {{\n{lines}}}"
