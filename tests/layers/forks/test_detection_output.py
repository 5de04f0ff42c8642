"""Every option against plain loops, since OpenCV lacks eta, CORNER_SIZE and the empty result."""

import math

import numpy as np
import pytest

from tests.support.small_nets import inputs_text, layer_text, normal, seeded_net

IMAGES, PRIORS, CLASSES = 2, 40, 3


def decoded(prior, shift, code_type):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code_type == "CORNER":
        return prior + shift
    if code_type == "CORNER_SIZE":
        return prior + shift * [width, height, width, height]
    x, y = (prior[0] + prior[2]) / 2 + shift[0] * width, (prior[1] + prior[3]) / 2 + shift[1] * height
    width, height = width * math.exp(shift[2]), height * math.exp(shift[3])
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def overlap(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0
    return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height)


def detect_by_loops(offsets, scores, priors, code_type, background, eta, top_k, keep_top_k):
    rows = []
    for image in range(IMAGES):
        found = []
        for label in sorted(set(range(CLASSES)) - {background}):
            candidates = [prior for prior in range(PRIORS) if scores[image, prior, label] > -0.5]
            threshold, kept = 0.7, []
            for prior in sorted(candidates, key=lambda prior: -scores[image, prior, label])[:top_k]:
                shift = offsets[image, prior, label % offsets.shape[2]] * priors[1, prior]
                box = decoded(priors[0, prior], shift, code_type)
                if all(overlap(box, other[3:]) <= threshold for other in kept):
                    kept.append([image, label, scores[image, prior, label], *box])
                    threshold *= eta if threshold > 0.5 else 1
            found += kept
        best = sorted(found, key=lambda row: -row[2])[:keep_top_k]
        rows += [row for row in found if row in best]
    return np.array(rows)


def detect(options, offsets, scores, priors):
    inputs = {"offsets": offsets.reshape(IMAGES, -1), "scores": scores.reshape(IMAGES, -1)}
    inputs["priors"] = priors.reshape(1, 2, -1)
    prototxt = inputs_text(**{name: array.shape for name, array in inputs.items()}) + layer_text(
        "DetectionOutput", f"detection_output_param {{ num_classes: {CLASSES} {options} }}", " ".join(inputs)
    )
    return seeded_net(prototxt)(**inputs)["y"].numpy()


def predictions(box_classes):
    corners = 0.05 * normal(PRIORS, 4, seed=1) + [0.3, 0.3, 0.6, 0.7]
    priors = np.stack([corners, np.tile([0.1, 0.1, 0.2, 0.2], (PRIORS, 1))])
    return normal(IMAGES, PRIORS, box_classes, 4, seed=2), normal(IMAGES, PRIORS, CLASSES, seed=3), priors


@pytest.mark.parametrize("code_type", ["CORNER", "CENTER_SIZE", "CORNER_SIZE"])
@pytest.mark.parametrize(
    ("box_classes", "background", "eta", "top_k", "keep_top_k"),
    [(1, 0, 1, None, None), (1, -1, 0.8, 15, None), (CLASSES, 2, 0.9, None, 4)],
)
def test_matches_plain_loops(code_type, box_classes, background, eta, top_k, keep_top_k):
    options = (
        f"code_type: {code_type} share_location: {box_classes == 1} background_label_id: {background} "
        f"confidence_threshold: -0.5 keep_top_k: {keep_top_k or -1} "
        f"nms_param {{ nms_threshold: 0.7 eta: {eta} top_k: {top_k or -1} }}"
    )
    expected = detect_by_loops(*predictions(box_classes), code_type, background, eta, top_k, keep_top_k)
    np.testing.assert_allclose(detect(options, *predictions(box_classes)), expected[None, None], atol=1e-6)


def test_variances_in_the_target_are_not_applied_again():
    offsets, scores, priors = predictions(1)
    expected = detect("", offsets, scores, priors)
    scaled = offsets * priors[1, :, None]
    np.testing.assert_allclose(detect("variance_encoded_in_target: true", scaled, scores, priors), expected, atol=1e-6)


@pytest.mark.parametrize("options", ["confidence_threshold: 99", "keep_top_k: 0", "nms_param { top_k: 0 }"])
def test_nothing_found_gives_a_placeholder_for_each_image(options):
    assert detect(options, *predictions(1)).tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]
