import numpy as np
import pytest

from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal

IMAGE = {"x": (2, 6, 5, 4)}
FEATURES_AND_IMAGE = {"x": (1, 1, 2, 3), "image": (1, 1, 30, 40)}
VARIANCES = "variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2"

CASES = {
    "permute": ("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }", IMAGE),
    "shuffle": ("ShuffleChannel", "shuffle_channel_param { group: 3 }", IMAGE),
    "normalize_ssd": ("Normalize", "norm_param { across_spatial: false channel_shared: false }", IMAGE),
    "interp_zoom": ("Interp", "interp_param { zoom_factor: 3 }", {"x": (1, 2, 3, 4)}),
    "interp_size": ("Interp", "interp_param { height: 7 width: 3 }", {"x": (1, 2, 3, 4)}),
    "depthwise": (
        "ConvolutionDepthwise",
        "convolution_param { num_output: 6 group: 6 kernel_size: 3 stride: 2 pad: 1 }",
        IMAGE,
    ),
    "priors": (
        "PriorBox",
        f"prior_box_param {{ min_size: 8 max_size: 20 aspect_ratio: 2 aspect_ratio: 3 flip: true clip: false "
        f"{VARIANCES} }}",
        FEATURES_AND_IMAGE,
    ),
    "priors_stepped": (
        "PriorBox",
        "prior_box_param { min_size: 8 min_size: 14 max_size: 14 max_size: 25 aspect_ratio: 2 flip: false clip: true "
        "step_h: 12 step_w: 16 offset: 0.25 variance: 0.3 }",
        FEATURES_AND_IMAGE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layer(case, with_opencv):
    type_name, options, shapes = CASES[case]
    inputs = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    ours, theirs = with_opencv(inputs_text(**shapes) + layer_text(type_name, options, " ".join(shapes)), **inputs)
    assert relative_error(ours, theirs) < 1e-6


def test_roi_pooling(with_opencv):
    regions = np.array([[0, 0, 0, 21, 17], [1, 3, 5, 9, 15], [1, 8, 2, 8, 2], [0, 13, 7, 40, 30]], np.float32)
    prototxt = inputs_text(x=(2, 2, 9, 11), regions=(4, 5)) + layer_text(
        "ROIPooling", "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }", "x regions"
    )
    ours, theirs = with_opencv(prototxt, x=normal(2, 2, 9, 11), regions=regions)
    np.testing.assert_array_equal(ours, theirs)


def assert_same_detections(ours, theirs, tolerance):
    """OpenCV fills its top up with rows of zeros, and does not keep the fork's order by class."""
    ours, theirs = ours[0, 0], theirs[0, 0][theirs[0, 0].any(axis=1)]
    theirs = theirs[np.lexsort((theirs[:, 1], theirs[:, 0]))]
    assert len(theirs) > 10
    np.testing.assert_array_equal(ours[:, :2], theirs[:, :2])
    np.testing.assert_allclose(ours[:, 2:], theirs[:, 2:], atol=tolerance, rtol=0)


DETECTORS = {
    "ssd": "code_type: CENTER_SIZE confidence_threshold: 0.2 keep_top_k: 25 "
    "nms_param { nms_threshold: 0.45 top_k: 30 }",
    "corner": "code_type: CORNER confidence_threshold: 0.9 keep_top_k: 60 nms_param { nms_threshold: 0.3 }",
}


@pytest.mark.parametrize("case", DETECTORS)
def test_detections(case, with_opencv):
    shapes = {"x": (2, 1, 4, 4), "image": (2, 1, 32, 32), "offsets": (2, 64 * 4), "scores": (2, 64 * 4)}
    prototxt = (
        inputs_text(**shapes)
        + layer_text(
            "PriorBox",
            f"prior_box_param {{ min_size: 12 max_size: 20 aspect_ratio: 2 flip: true clip: false {VARIANCES} }}",
            "x image",
            "priors",
        )
        + layer_text(
            "DetectionOutput",
            f"detection_output_param {{ num_classes: 4 share_location: true background_label_id: 0 "
            f"{DETECTORS[case]} }}",
            "offsets scores priors",
        )
    )
    inputs = {name: 0.5 * normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    assert_same_detections(*with_opencv(prototxt, **inputs | {"scores": 0.5 + inputs["scores"]}), 1e-6)


def test_mobilenet_ssd(shared, with_opencv):
    prototxt = (shared / "corpus/fork_nets/mobilenet_ssd.prototxt").read_text()
    # Untrained, the net is never as sure as the file asks.
    prototxt = prototxt.replace("confidence_threshold: 0.25", "confidence_threshold: 0.05")
    assert_same_detections(*with_opencv(prototxt, data=normal(1, 3, 300, 300)), 1e-5)
