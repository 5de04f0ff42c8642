"""Nets that both exports are tried on."""

import json

from tests.support.small_nets import inputs_text, layer_text

HOSTILE_NAME = '"""\ninjected()\r# {0} \\'
_HOSTILE = json.dumps(HOSTILE_NAME)
HOSTILE_NET = f"""
name: {_HOSTILE}
layer {{ name: "in" type: "Input" top: {_HOSTILE} input_param {{ shape {{ dim: 1 dim: 3 }} }} }}
layer {{ name: {_HOSTILE} type: "TanH" bottom: {_HOSTILE} top: "torch" }}
layer {{ name: "forward" type: "InnerProduct" bottom: "torch" top: "class" inner_product_param {{ num_output: 3 }} }}
layer {{ name: "1\u202e" type: "InnerProduct" bottom: "class" top: "self" inner_product_param {{ num_output: 3 }} }}
layer {{ name: "" type: "Eltwise" bottom: "torch" bottom: "class" bottom: "self" top: "tanh" }}
layer {{ name: "a" type: "ReLU" bottom: "class" top: "forward_2.weight" }}
"""


def as_deploy_net(sketch):
    """The sketch with inputs in place of its Parameter layers, or None if it is refused or draws by chance."""
    if sketch.refusal:
        return None
    sketch.phase = "TEST"
    if any(planned.layer.is_random for planned in sketch.plan().layers):
        return None
    sketch.layers = [
        {"name": layer["name"], "type": "Input", "top": layer["top"], "input_param": layer["parameter_param"]}
        if layer["type"] == "Parameter"
        else layer
        for layer in sketch.layers
        if not layer["name"].startswith("probe_")
    ]
    return sketch.text


def sequence_net():
    """Its static input's two axes both have the size of the batch."""
    return inputs_text(x=(3, 2, 2), flags=(3, 2), static=(2, 2)) + layer_text(
        "LSTM", "recurrent_param { num_output: 3 }", "x flags static"
    )


def fork_net(with_loops):
    """Every fork layer, or those without loops over their data."""
    depthwise = "convolution_param { num_output: 4 group: 4 kernel_size: 3 pad: 1 }"
    layers = [
        ("DepthwiseConvolution", depthwise, "x", "a"),
        ("ConvolutionDepthwise", depthwise, "a", "b"),
        ("BN", "bn_param { bn_mode: LEARN }", "b", "c"),
        ("BN", "bn_param { frozen: true }", "c", "d"),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }", "d", "e"),
        ("Normalize", "norm_param { across_spatial: false channel_shared: false }", "e", "f"),
        ("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "f", "g mask"),
        ("Upsample", "", "g mask", "h"),
        ("Pooling", "pooling_param { pool: AVE global_pooling: true }", "x", "gate"),
        ("Axpy", "", "gate h x", "i"),
        ("Interp", "interp_param { zoom_factor: 2 pad_beg: -1 }", "i", "zoomed"),
        ("Permute", "permute_param { order: 0 order: 2 order: 3 }", "i", "j"),
        ("Flatten", "", "j", "flat"),
        ("PriorBox", "prior_box_param { min_size: 3 }", "i x", "priors"),
    ]
    if with_loops:
        layers += [
            ("DetectionOutput", "detection_output_param { num_classes: 4 keep_top_k: 5 }", "flat flat priors", "found"),
            ("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }", "i regions", "pooled"),
        ]
    inputs = inputs_text(x=(1, 4, 6, 6)) + inputs_text(regions=(1, 5)) * with_loops
    return inputs + "".join(layer_text(*layer) for layer in layers)
