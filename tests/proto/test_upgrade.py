"""Old generations of prototxt, against Caffe's own upgrade tool."""

from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

import pytest
from google.protobuf import text_format

from caffe_repro.errors import CaffeReproError
from caffe_repro.proto import schema
from caffe_repro.proto.prototxt import parse_net, parse_solver, read_net

V0_TYPES = """accuracy bnll concat conv data dropout euclidean_loss flatten hdf5_data hdf5_output im2col images
infogain_loss innerproduct lrn multinomial_logistic_loss pool relu sigmoid softmax softmax_loss split tanh
window_data"""
# Every type gets every option: each must keep its own, and drop the others.
V0_OPTIONS = """num_output: 3 biasterm: false weight_filler { type: "xavier" } bias_filler { value: 1 } pad: 1
kernelsize: 3 group: 3 stride: 2 pool: AVE dropout_ratio: 0.25 local_size: 3 alpha: 2 beta: 0.5 k: 2 source: "s"
scale: 0.5 meanfile: "m" batchsize: 7 cropsize: 5 mirror: true blobs_lr: [1, 2] weight_decay: 0 rand_skip: 4
det_fg_threshold: 0.75 det_bg_threshold: 0.25 det_fg_fraction: 0.5 det_context_pad: 2 det_crop_mode: "square"
new_height: 8 new_width: 9 shuffle_images: true concat_dim: 0 hdf5_output_param { file_name: "f" }
blobs { num: 1 channels: 1 height: 1 width: 1 data: 4 }"""
V1_TYPES = schema.V1LayerParameter.LayerType.keys()[1:]

NETS = {
    "v0": 'name: "old" force_backward: true input: "x" input_dim: [1, 2, 3, 4]\n'
    + "".join(
        f'layers {{ layer {{ name: "{name}" type: "{name}" {V0_OPTIONS} }} bottom: "x" top: "{name}" }}\n'
        for name in V0_TYPES.split()
    ),
    "v0_padding": """input: "x" input_dim: [1, 2, 3, 4]
        layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "x" top: "padded" }
        layers { layer { name: "conv" type: "conv" kernelsize: 5 } bottom: "padded" top: "conv" }
        layers { layer { name: "pool" type: "pool" kernelsize: 3 } bottom: "padded" top: "pool" }""",
    "v1": "".join(f'layers {{ name: "{name}" type: {name} bottom: "x" top: "y" }}\n' for name in V1_TYPES),
    "v1_options": """input: "a" input: "b" input_shape { dim: 1 } input_shape { dim: [2, 3] } state { level: 2 }
        layers { name: "d" type: DATA include { phase: TEST } data_param { source: "s" scale: 2 crop_size: 3 }
                 transform_param { mirror: true crop_size: 9 } }
        layers { name: "i" type: IMAGE_DATA exclude { stage: "s" } image_data_param { mean_file: "m" mirror: true } }
        layers { name: "w" type: WINDOW_DATA window_data_param { crop_size: 4 } }
        layers { name: "c" type: CONVOLUTION param: ["w", ""] blob_share_mode: PERMISSIVE blobs_lr: [0, 2, 3]
                 weight_decay: 0 loss_weight: 0.5 convolution_param { kernel_size: 3 }
                 loss_param { normalize: false } }""",
    "current": """input: "a" input: "b" input_dim: [1, 2, 3, 4, 5, 6, 7, 8]
        layer { name: "bn" type: "BatchNorm" param { lr_mult: 1 } param { name: "v" } param { decay_mult: 2 } }""",
}


def upgraded_by(caffe, path):
    upgraded = caffe.scratch / f"upgraded_{Path(path).name}"
    with suppress(CalledProcessError):  # it exits with 1 after dropping a V0 option, but still writes the file
        caffe.tool("upgrade_net_proto_text", path, upgraded)
    return upgraded.read_text()


def as_written(prototxt):
    return text_format.Parse(prototxt, schema.NetParameter())


@pytest.mark.parametrize("name", NETS)
def test_as_caffe_upgrades(from_caffe, tmp_path, name):
    (tmp_path / "old.prototxt").write_text(NETS[name])
    theirs = from_caffe(f"upgrade_{name}", lambda caffe: {"text": upgraded_by(caffe, "old.prototxt")})
    assert str(parse_net(NETS[name]).definition) == str(as_written(str(theirs["text"])))


def test_published_old_nets(caffe, shared):
    paths = [path for path in sorted((shared / "corpus").glob("[nt]*/*.prototxt")) if "layers {" in path.read_text()]
    assert len(paths) > 10
    for path in paths:
        assert str(read_net(path).definition) == str(as_written(upgraded_by(caffe, path))), path.name


@pytest.mark.parametrize(
    ("prototxt", "message"),
    [
        ('layer { name: "a" type: "ReLU" }\nlayers { type: RELU }', ":2: .*mixed"),
        ('\nlayers { name: "a" }', ':2: layer "a": the layer has no type'),
        ('layers {\n layer { name: "a" type: "convolution" } }', ':2: layer "a" .*unknown layer type'),
        (
            'layers { layer { type: "padding" } bottom: "x" top: "p" }\nlayers { layer { type: "relu" } bottom: "p" }',
            ":2: ",
        ),
        ('input: "x"\ninput_dim: [1, 2, 3]', ":1: .*four input_dim"),
        ('layer { name: "d" type: "Data" data_param {\n crop_size: 3 } }', ":2: .*silently ignores"),
    ],
)
def test_faults_keep_their_lines(prototxt, message):
    with pytest.raises(CaffeReproError, match=message):
        parse_net(prototxt)


def test_the_old_solver_enum():
    assert parse_solver("solver_type: RMSPROP").definition.type == "RMSProp"
    with pytest.raises(CaffeReproError, match="both"):
        parse_solver('solver_type: ADAM type: "Adam"')
