import numpy as np
import pytest

from caffe_repro.errors import CaffeReproError
from caffe_repro.net.reading import read_plan
from tests.support.small_nets import inputs_text, layer_text, seeded_net

SHAPES = {"x": (1, 4, 2, 2), "flat": (1, 8), "priors": (1, 2, 8), "regions": (1, 5)}
DETECTOR = "flat flat priors"


@pytest.mark.parametrize(
    ("type_name", "options", "bottoms", "problem"),
    [
        ("Permute", "permute_param { order: 1 order: 1 }", "x", "different axes"),
        ("Permute", "permute_param { order: 4 }", "x", "different axes"),
        ("ShuffleChannel", "shuffle_channel_param { group: 3 }", "x", "must divide 4 channels"),
        ("Axpy", "", "x x x", "one value for each sample and channel"),
        ("BN", "", "x", "SegNet's BN or PSPNet's"),
        ("BN", "bn_param { bn_mode: INFERENCE frozen: true }", "x", "SegNet's BN or PSPNet's"),
        ("Interp", "interp_param { zoom_factor: 2 height: 4 width: 4 }", "x", "either height and width"),
        ("Interp", "interp_param { zoom_factor: 2 pad_beg: 1 }", "x", "0 or negative"),
        ("Interp", "interp_param { shrink_factor: 0 }", "x", "must be positive"),
        ("Upsample", "upsample_param { scale: 2 }", "x", "only SegNet's Upsample"),
        ("Upsample", "upsample_param { scale: 3 pad_out_w: true }", "x x", "needs a scale of 2"),
        ("ConvolutionDepthwise", "convolution_param { num_output: 8 kernel_size: 1 }", "x", "num_output must equal"),
        ("DepthwiseConvolution", "convolution_param { num_output: 4 kernel_size: 1 }", "x", "group must equal"),
        ("DepthwiseConvolution", "convolution_param { dilation: 2 }", "x", "ignores dilation"),
        ("PriorBox", "prior_box_param { min_size: 4 max_size: 4 }", "x x", "larger max_size"),
        ("PriorBox", "prior_box_param { min_size: 4 step_h: 4 }", "x x", "step_h and step_w"),
        ("ROIPooling", "roi_pooling_param { pooled_h: 2 }", "x regions", "pooled_w is missing"),
        ("DetectionOutput", "detection_output_param { num_classes: 3 }", DETECTOR, "3 values for each of 2 prior"),
        ("Normalize", "transform_param { resize_param { height: 3 } }", "x", "resize_param.*SSD fork"),
    ],
)
def test_bad_options(type_name, options, bottoms, problem):
    with pytest.raises(CaffeReproError, match=rf'(?s):5: layer "y" \({type_name}\).*{problem}'):
        seeded_net(inputs_text(**SHAPES) + layer_text(type_name, options, bottoms))


@pytest.mark.parametrize(
    ("type_name", "options", "shape", "problem"),
    [
        ("Upsample", "", (1, 4, 2, 2), "outside the 4x4 top"),
        ("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", (1, 5), "not in the batch"),
    ],
)
def test_bad_positions(type_name, options, shape, problem):
    net = seeded_net(inputs_text(x=SHAPES["x"], places=shape) + layer_text(type_name, options, "x places"))
    with pytest.raises(CaffeReproError, match=problem):
        net(x=np.ones(SHAPES["x"]), places=np.full(shape, 16))


@pytest.mark.parametrize(
    ("name", "side", "output", "shape"),
    [
        ("densenet121", 32, "fc6", (1, 1000, 1, 1)),
        ("mobilenet_depthwise", 32, "fc7", (1, 1000, 1, 1)),
        ("shufflenet_v1", 32, "fc1000", (1, 1000, 1, 1)),
        ("segnet_basic", 24, "argmax", (1, 1, 24, 32)),
    ],
)
def test_published_nets_run(shared, name, side, output, shape):
    data = np.ones((1, 3, side, 32))
    net = seeded_net((shared / f"corpus/fork_nets/{name}.prototxt").read_text(), input_shapes={"data": data.shape})
    top = net(data)[output]
    assert top.shape == shape
    assert top.isfinite().all()


def test_pspnet_has_its_own_bn(shared):
    plan = read_plan(shared / "corpus/fork_nets/pspnet50.prototxt")
    assert [plan.shapes[top] for top in plan.graph.outputs] == [(1, 150, 473, 473)]
    assert {len(planned.specs) for planned in plan.layers if planned.node.type == "BN"} == {4}


def test_deeplab_is_refused_with_each_unknown_name_once(shared):
    with pytest.raises(CaffeReproError, match="12 unknown names") as refused:
        read_plan(shared / "corpus/fork_nets/deeplab_v1.prototxt")
    for problem in ("type IMAGE_SEG_DATA", "type MAT_WRITE", '"has_label"', '"hole", here and in 3 more'):
        assert str(refused.value).count(problem) == 1


def test_a_published_ssd_file_that_asks_for_result_files_runs_and_says_that_none_are_written(caplog):
    options = 'detection_output_param { num_classes: 4 save_output_param { output_directory: "out" } }'
    seeded_net(inputs_text(**SHAPES) + layer_text("DetectionOutput", options, DETECTOR))
    assert "not written to files" in caplog.text
